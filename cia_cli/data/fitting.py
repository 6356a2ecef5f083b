"""Chooses the columns and the encoders that suit a profile's model and task."""

from dataclasses import dataclass

import pyarrow as pa
import torch

from cia_cli.base.errors import InputError
from cia_cli.base.hub import Parts
from cia_cli.base.references import is_on_hub, is_reference
from cia_cli.core.records import IGNORED, MASK, Inputs
from cia_cli.core.task import Task
from cia_cli.data.encoders.answers import Answers
from cia_cli.data.encoders.features import Features, is_measure
from cia_cli.data.encoders.gaps import Gaps
from cia_cli.data.encoders.masks import Masks
from cia_cli.data.encoders.pictures import Pictures, Transformed, sized_for
from cia_cli.data.encoders.tags import Tags, Words
from cia_cli.data.encoders.tensors import Arrays, Preprocessed
from cia_cli.data.encoders.text import FEWEST_WORDS, Text, is_prose
from cia_cli.data.encoders.token_rows import IDS, TokenRows
from cia_cli.data.encoders.tokens import Tokens
from cia_cli.data.encoding import Encoder, input_columns
from cia_cli.data.labels import Labels
from cia_cli.data.table import Table, is_array, is_chat, is_picture, is_string
from cia_cli.schema.profile import DataOptions, ModelOptions, Profile

_INSTRUCTIONS = (
    (("prompt",), "completion"),
    (("instruction", "input"), "output"),
    (("instruction", "context"), "response"),
    (("question",), "answer"),
)
_PAIRS = (
    *((("input",), "target"), (("input",), "output"), (("source",), "target")),
    *((("text",), "summary"), (("document",), "summary"), (("dialogue",), "summary")),
)
_WORDS, _TAGS = ("tokens", "words", "text"), ("ner_tags", "tags", "labels")
TextEncoder = Tokens | TokenRows | Answers | Words


def options_for_table(table: Table, profile: Profile, task: Task) -> DataOptions:
    """For a language model, with its inputs and its answer settled. Its label is its text."""
    options, form = profile.data, task.form
    # Simulations of the other tasks take tokens only if --input names them.
    finds_tokens = options.format or form.tags or (form.generates and not form.causal)
    if finds_tokens and IDS in table.names and not (options.inputs or options.answer):
        # transformers' trainers call a classifier's label so.
        renamed = not task.form.generates and options.label not in table.names
        label = "labels" if renamed and "labels" in table.names else options.label
        options = options.model_copy(update={"inputs": [IDS], "label": label})
    if not task.form.generates:
        if options.answer:
            raise InputError("--answer is for a language model.", "Add --task language-model.")
        return _for_tags(table, options) if form.tags else options
    if options.label != DataOptions().label:
        raise InputError(
            "A language model learns its text, so it takes no --label.",
            "For a column that it learns to say after the inputs, use --answer.",
        )
    inputs, answer = options.inputs, options.answer
    if not inputs:
        chats = [name for name in table.names if is_chat(table.column(name).type)]
        usual = _INSTRUCTIONS + _PAIRS * form.encodes_prompt
        for prompts, said in () if form.fills_gaps else usual:
            if not inputs and {prompts[0], said} <= {*table.names} and answer in (None, said):
                inputs, answer = [name for name in prompts if name in table.names], said
        inputs = inputs or [name for name in (*chats, "text") if name in table.names][:1]
        inputs = inputs or input_columns(table, options.model_copy(update={"label": answer or ""}))
    answer = answer or ("labels" if form.encodes_prompt and inputs == [IDS] else None)
    if form.fills_gaps and answer:
        raise InputError("A masked language model has no --answer.", "Name its text with --input.")
    if form.encodes_prompt and not answer:
        raise InputError(
            f"An encoder-decoder learns an answer to each input, and {table.where} names none.",
            "Name the two columns with --input and --answer.",
        )
    settled = {"inputs": inputs, "answer": answer, "label": answer or inputs[0]}
    return options.model_copy(update=settled)


def _for_tags(table: Table, options: DataOptions) -> DataOptions:
    def first(*names: str) -> str:
        return next((name for name in names if name in table.names), names[0])

    label = first(options.label, *_TAGS) if options.label == DataOptions().label else options.label
    if len(inputs := options.inputs or [first(*_WORDS)]) > 1:
        raise InputError("A token classifier takes one column of words.", "Give --input once.")
    return options.model_copy(update={"inputs": inputs, "label": label})


def encoder_for(
    table: Table,
    columns: list[str],
    options: DataOptions,
    model: str,
    task: Task,
    recorded: bool,
    saved: str | None = None,
) -> Encoder:
    generates = task.form.generates
    if options.preprocess and task.form.encodes_prompt:
        raise InputError(
            "An encoder-decoder's records take no --preprocess.",
            "Give the finished texts, or their tokens in the columns input_ids and labels.",
        )
    if options.preprocess:
        columns = list(dict.fromkeys([*columns, options.label])) if generates else columns
        kind = table.column(columns[0]).type
        alone = len(columns) == 1 and (is_picture(kind) or is_array(kind) or is_string(kind))
        encoder: Encoder = Preprocessed(options.preprocess, columns, alone)
    elif is_on_hub(model):
        encoder = _from_hub(table, columns, options, Parts(model, saved), task)
    elif generates or task.form.tags:
        raise InputError(
            "A language model needs its tokenizer.",
            "Name it with --model hf:ID. For a model of your own, give a --preprocess that "
            "makes input_ids and attention_mask, padded to one length.",
        )
    elif recorded:
        encoder = _unchanged(table, columns, options)
    else:
        encoder = _fitted(table, columns, options, is_reference(model))
    return _Prompted(encoder) if generates else encoder


def tokens_for(columns: list[str], options: DataOptions, parts: Parts, task: Task) -> TextEncoder:
    most, form, context = options.max_tokens, task.form, parts.context
    if options.format or columns == [IDS] or form.encodes_prompt or form.tags:
        most = min(most, context or most)
    if form.encodes_prompt:
        return Answers(parts, columns, str(options.answer), most)
    if columns == [IDS]:
        return TokenRows(most, parts.padding, form.generates)
    if form.tags:
        return Words(parts.tokenizer(for_words=True), columns[0], most)
    tokenizer = parts.tokenizer()
    return Tokens(tokenizer, columns, most, form.causal, options.answer, options.format, context)


def labels_by_position(
    table: Table, options: DataOptions, task: Task, encoder: Encoder, model: ModelOptions
) -> Labels | None:
    """Those of tokens or pixels, if the task has such."""
    if isinstance(encoder, _Prompted):
        return _NextTokens(options.label, ("token",), encoder.whole)
    if task.form.tags:
        known = Parts(model.name, model.saved).classes if is_on_hub(model.name) else []
        return Tags.fit(table, options, encoder, known)
    return Masks.fit(table, options) if task.form.masks else None


def _fitted(table: Table, columns: list[str], options: DataOptions, own_model: bool) -> Encoder:
    """For a model that `cia` trains."""
    first = table.column(columns[0])
    if len(columns) == 1 and not is_measure(first, options.encoding):
        if is_picture(first.type):
            return Pictures(columns[0], options.size)
        if is_array(first.type):
            tokens = own_model and pa.types.is_integer(first.type.value_type)
            return Arrays(columns[0], standardise=not (tokens or is_reference(options.source)))
        if is_prose(first, FEWEST_WORDS) or (options.inputs and is_string(first.type)):
            return Text.fit(table, columns[0], options)
    return Features.fit(table, columns, options.encoding)


def _unchanged(table: Table, columns: list[str], options: DataOptions) -> Encoder:
    """For a model that was trained elsewhere: numbers as they are, and pixels from 0 to 1."""
    kind = table.column(columns[0]).type
    if len(columns) > 1 or not (is_picture(kind) or is_array(kind)):
        return Features.as_they_are(table, columns)
    if is_picture(kind) and options.transform:
        return Transformed(columns[0], options.transform, options.size)
    if is_picture(kind):
        return Pictures(columns[0], options.size, fractions=True)

    def inputs(table: Table) -> torch.Tensor:
        values = Arrays(columns[0], False)(table)
        return values / 255 if values.dtype == torch.uint8 else values

    return inputs


def _from_hub(
    table: Table, columns: list[str], options: DataOptions, parts: Parts, task: Task
) -> Encoder:
    kind = table.column(columns[0]).type
    if not parts.takes_pictures:
        plain = tokens_for(columns, options, parts, task)
        is_masked = task.form.fills_gaps
        return Gaps(plain, (*parts.tokenizer().all_special_ids,)) if is_masked else plain
    if is_picture(kind):
        # A mask has to be resized with its picture.
        own_size = options.size or task.form.masks
        fitted = None if own_size else sized_for(parts.home("AutoImageProcessor"))
        return Pictures(columns[0], options.size, fitted=fitted)
    if is_array(kind) and Arrays(columns[0], False)(table).dtype == torch.uint8:
        return Arrays(columns[0], False)
    raise InputError(
        f"{parts.model} takes pictures, and the column '{columns[0]}' holds {kind}.",
        "Name a column of pictures or of uint8 arrays with --input, or give a --preprocess.",
    )


@dataclass(frozen=True)
class _Prompted:
    """A language model's inputs: all that the `whole` encoder gives, but for the labels."""

    whole: Encoder

    def __call__(self, table: Table) -> Inputs:
        if isinstance(made := self.whole(table), torch.Tensor):
            return made
        # The tokens come first, since they are what tells one record from another.
        return {n: made[n] for n in sorted(made, key=lambda n: n != "input_ids") if n != "labels"}


@dataclass(frozen=True)
class _NextTokens(Labels):
    encoder: Encoder

    def __call__(self, table: Table) -> torch.Tensor:
        made = self.encoder(table)
        named = {"input_ids": made} if isinstance(made, torch.Tensor) else made
        labels = named.get("labels", named.get("input_ids", next(iter(named.values()))))
        if labels.ndim != 2 or labels.is_floating_point():
            raise InputError(
                f"A record's tokens are {labels.dtype} of shape {tuple(labels.shape[1:])}.",
                "Have --preprocess give one row of whole numbers for each.",
            )
        labels = labels.where(named[MASK] != 0, IGNORED) if MASK in named else labels
        for row in (labels[:, 1:] == IGNORED).all(dim=1).nonzero().tolist()[:1]:
            raise InputError(
                f"Record {row[0]} of {table.where} (counting from 0) has no token to learn.",
                "Drop it, or allow longer texts.",
            )
        return labels
