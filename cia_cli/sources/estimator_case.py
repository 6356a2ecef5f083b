"""The run of an estimator. It keeps the outputs and the labels, and neither model nor inputs.

Only the first audit has the inputs, so what the checks make of them is kept for later ones.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from cia_cli.base.arrays import Ints
from cia_cli.base.errors import InputError, refusing
from cia_cli.base.files import write_atomically
from cia_cli.core.records import Records
from cia_cli.data.predictions import LOT
from cia_cli.data.table import Table
from cia_cli.runs.reader import Run
from cia_cli.runs.stored import store
from cia_cli.schema.documents.base import Part
from cia_cli.schema.documents.premises import Caveat, Premise
from cia_cli.schema.manifest import StoredFile
from cia_cli.schema.metrics import Answers
from cia_cli.schema.profile import CACHE_KEY, DataOptions, Profile, amended
from cia_cli.sources.predictions_case import PredictionsCase

OUTPUTS, _FACTS = "estimator.parquet", "estimator.json"
LABEL, SITE, PERSON, COPY = "label", "site", "person", "copy"
"""Columns of the stored table. The last two hold numbers that say nothing but who is alike."""
OPEN_LATER = ("attack.seed", "membership.", "custom.", "runtime.", CACHE_KEY)
_OF_TABLES = ("no-references", "rounded-outputs")
_AGAIN = "Audit the estimator again from Python."


class Facts(Part):
    """What was seen of the estimator and its inputs."""

    outputs: StoredFile
    classes: list[str]
    group_column: str | None
    repeating: tuple[str, ...]
    notes: tuple[str, ...]
    premises: list[Premise]
    caveats: list[Caveat]
    of_inputs: list[Premise] | None = None
    """None until an audit has checked them."""
    records: str | None = None
    """A digest of the records that it was asked about."""
    gives_margins: bool = False
    """Whether the outputs only rank the classes, as those of `decision_function` do."""

    def write(self, folder: Path) -> None:
        write_atomically(folder / _FACTS, self.model_dump_json().encode())


@dataclass(frozen=True)
class EstimatorCase(PredictionsCase):
    facts: Facts = field(kw_only=True)
    same_inputs: Ints = field(kw_only=True)
    inputs: Records | None = field(default=None, kw_only=True)
    """For each row, in the audit that was handed them. No attack gets these."""
    knows_inputs = True
    to_get_references = (
        "Give labels, and an estimator that sklearn.base.clone can copy and that fit(X, y) trains "
        "as this one was trained. Or audit a table of predictions with references of your own."
    )

    @cached_property
    def copies(self) -> Ints:
        return self.same_inputs

    @property
    def answers(self) -> Answers | None:
        return "scores" if self.facts.gives_margins and self.labelled else super().answers

    def without_model(self, records: Records) -> Records:
        """Their inputs. A later audit has none, and goes by what the first one found."""
        if self.inputs is None:
            return records[:0]
        lots = self.dataset.records.fields[LOT].numpy()
        order = np.argsort(lots)
        return self.inputs[order[np.searchsorted(lots[order], records.fields[LOT].numpy())]]

    def about_inputs(self, examine: Callable[[Records], Iterable[Premise]]) -> list[Premise]:
        """What `examine` makes of the inputs, or made of them when they were at hand."""
        if self.inputs is not None:
            found = list(examine(self.inputs))
            self.facts.model_copy(update={"of_inputs": found}).write(self.run.folder)
            return found
        cause = "the first audit stopped before it had compared the inputs"
        unchecked = [Premise.of("non-members", "open", cause, _AGAIN)]
        return unchecked if self.facts.of_inputs is None else self.facts.of_inputs


def store_outputs(folder: Path, table: pa.Table) -> StoredFile:
    pq.write_table(table, content := pa.BufferOutputStream(), use_dictionary=False)
    return store(folder, OUTPUTS, content.getvalue().to_pybytes())


def reopened(
    run: Run,
    stored: Profile,
    settings: Mapping[str, Any],
    case_of: Callable[[Run, Table, Profile], PredictionsCase],
) -> EstimatorCase:
    """`case_of` opens a table of predictions."""
    for key in (key for key in settings if not key.startswith(OPEN_LATER)):
        raise InputError(
            f"'{key}' needs the estimator and its records, and a run has neither.", _AGAIN
        )
    with refusing(f"The run {run.folder} is damaged", _AGAIN, OSError, ValueError):
        facts = Facts.model_validate_json((run.folder / _FACTS).read_bytes())
        if not facts.outputs.holds(content := (run.folder / OUTPUTS).read_bytes()):
            raise ValueError(f"{OUTPUTS} does not match its checksum")
    table, profile = pq.read_table(pa.BufferReader(content)), amended(stored, settings)
    columns = DataOptions(
        label=LABEL,
        classes=facts.classes,
        client_column=SITE if SITE in table.column_names else None,
        group_column=PERSON if PERSON in table.column_names else "",
    )
    rows = Table(table.drop_columns(COPY), "The estimator's records")
    case = case_of(run, rows, profile.model_copy(update={"data": columns}))
    seen = facts.model_dump(include={"group_column", "repeating", "notes"})
    case = replace(
        case,
        profile=profile,
        dataset=replace(case.dataset, **seen),
        premises=(*facts.premises, *case.premises),
        caveats=[*facts.caveats, *(each for each in case.caveats if each.code not in _OF_TABLES)],
    )
    shared = {each.name: getattr(case, each.name) for each in fields(case)}
    return EstimatorCase(**shared, facts=facts, same_inputs=table[COPY].to_numpy())
