"""Loads the data that a profile names."""

from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import torch

from cia_cli.base.errors import InputError
from cia_cli.core.records import MASK
from cia_cli.core.task import Task
from cia_cli.data.attached import Attachment
from cia_cli.data.canaries import with_canaries
from cia_cli.data.dataset import Dataset
from cia_cli.data.encoders.text import Text
from cia_cli.data.encoding import (
    Encoding,
    companions,
    input_columns,
    property_column,
    property_flags,
)
from cia_cli.data.fitting import encoder_for, labels_by_position, options_for_table
from cia_cli.data.guards import within_budget
from cia_cli.data.labels import fit_labels, label_columns, require_learnable, require_one_spelling
from cia_cli.data.named import GENERATED, NAMES, generated_text, load_named, locate
from cia_cli.data.people import People, groups_as_spelt
from cia_cli.data.secrets import Secrets
from cia_cli.data.split import split
from cia_cli.data.table import Table, joined, read_parts
from cia_cli.schema.profile import DataOptions, Profile, RecordsOptions


def load_dataset(profile: Profile, task: Task) -> Dataset:
    secrets, count = Secrets.of(profile, task), profile.canaries
    if secrets and not count:
        raise InputError("--secret is the pattern of canaries.", "Add --canaries 20.")
    with within_budget(profile.runtime):
        dataset = _load(profile, task)
    return with_canaries(dataset, count, profile.seed, secrets) if count else dataset


def _load(profile: Profile, task: Task) -> Dataset:
    options = profile.data
    if options.non_members:
        given = RecordsOptions(members=options.source, non_members=options.non_members)
        attachment = Attachment.read(profile.model_copy(update={"records": given}))
        return attachment.dataset(*attachment.encoded(task), task)
    source = locate(options.source)
    suits = task.form.one_class or (source == GENERATED and task.form.generates)
    if source in NAMES and not suits:
        raise InputError(
            f"The data set {source} has one class a record, so the task {profile.task} cannot "
            "learn from it.",
            "Give your own table with --data, or leave out --task.",
        )
    if source == GENERATED:
        return replace(_from_tables([Table(generated_text(), source)], profile, task), notes=())
    if source not in NAMES:
        return _from_tables(read_parts(source, options), profile, task)
    for key in ("label", "client_column", "group_column", "inputs", "size", "classes"):
        if getattr(options, key) not in (getattr(DataOptions(), key), ""):
            raise InputError(
                f"The data set {source} has no columns to choose from, so data.{key} is fixed.",
                "Leave out that option, or give your own table with --data.",
            )
    return load_named(source, options, task)


def _from_tables(parts: list[Table], profile: Profile, task: Task) -> Dataset:
    train, has_test = parts[0], len(parts) > 1
    options = options_for_table(train, profile, task)
    needed = dict.fromkeys(label_columns(options.label, train.names), "--label")
    may_be_empty = task.form.yes_or_no or task.form.generates
    for name in needed:
        (train.column if may_be_empty else train.filled)(name, "--label")
    if has_test and not task.form.generates:
        require_one_spelling(train, parts[1], options)
    people = People.find(parts, options)
    columns = input_columns(train, options, without=people.no_inputs)
    along = [name for name in companions(columns, options) if name in train.names]
    needed = dict.fromkeys([*columns, *along], "--input") | needed
    if options.property:
        needed[property_column(options.property, train.names)] = "--property"
    if options.group_column and options.encoding < 3:
        needed[options.group_column] = "--group-column"
    selected = [pa.table({n: part.column(n, flag) for n, flag in needed.items()}) for part in parts]
    table = joined([Table(each, train.where) for each in selected])

    inputs = encoder_for(table, columns, options, profile.model.name, task, recorded=False)
    labels = labels_by_position(table, options, task, inputs, profile.model)
    labels = labels or fit_labels(table, options, task, scaled=True)
    require_learnable(labels, task)
    has_property = property_flags(table, options.property) if options.property else None
    sites = None
    if (client := options.client_column) is not None:
        with_sites = [part for part in parts if part is train or part.is_filled(client)]
        sites = tuple(site for part in with_sites for site in part.texts(client, "--client-column"))
    encoding = Encoding(tuple(columns), inputs, labels)
    records = encoding(table)
    known, held_out = records.labels[: len(train)], records.labels[len(train) :]
    if has_test and task.form.one_class and not torch.isin(held_out, known).any():
        raise InputError(
            f"No class in the test part of {train.where} occurs in its training part.",
            "If the test part is unlabelled, give only the training file with --data.",
        )
    dataset = Dataset(
        records,
        labels.names,
        len(train),
        sites,
        groups=groups_as_spelt([table], options),
        has_property=has_property,
        encoding=encoding,
        task=task,
        notes=tuple(encoding.notes(train, options)),
        tables=(table,) if len(columns) > 1 else (),
    )
    if isinstance(inputs, Text):
        repeats = inputs.repeats(table) if options.drop_repeats else None
        dataset = replace(dataset, words=inputs.words, left_out=repeats)
    elif options.drop_repeats and MASK in records.fields:
        firsts = np.unique(records.stored.numpy(), axis=0, return_index=True)[1]
        dataset = replace(dataset, left_out=np.isin(np.arange(len(records)), firsts, invert=True))
    return people.grouped(dataset, partial(split, profile=profile))
