"""A table of predictions as records: each holds what the models said of it, and its label."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from cia_cli.base.arrays import Flags, Floats, Ints
from cia_cli.base.errors import InputError, listed
from cia_cli.base.hashing import derive_rng
from cia_cli.core.records import Records
from cia_cli.core.task import Task
from cia_cli.core.truth import Truth
from cia_cli.data.attached import FEWEST, GIVE_MORE, Attachment
from cia_cli.data.dataset import Dataset
from cia_cli.data.encoding import Encoding
from cia_cli.data.guards import require_memory, within_budget
from cia_cli.data.labels import label_columns, plain_label
from cia_cli.data.outputs import AUDITED, INSIDER, Outputs, labels_and_outputs, with_own_answers
from cia_cli.data.table import Table
from cia_cli.schema.profile import DataOptions, Profile

LOT = "lot"
"""A field with a random number for each record. Equal outputs do not make two records copies."""
_MEMBER = ("true", "1", "yes", "y", "member", "in", "train", "training")
_OTHER = ("false", "0", "no", "n", "non-member", "nonmember", "out", "test", "val", "validation")


@dataclass(frozen=True, eq=False)
class Predictions:
    dataset: Dataset
    """Its inputs are records x models x outputs: the audited model, references, insiders."""
    truth: Truth
    outputs: Outputs
    """The audited model's, in the order of the data set."""
    references: tuple[str, ...]
    labelled: bool
    """If not, each record has the audited model's answer in place of a label."""

    @classmethod
    def read(cls, table: Table, profile: Profile, task: Task) -> "Predictions":
        member, options = member_flags(table, profile.predictions.member), profile.data
        jobs = {profile.predictions.member, options.client_column, options.group_column}
        jobs |= set(label_columns(options.label, table.names))
        free = [name for name in table.names if name not in jobs]
        if not (labelled := not task.form.one_class or has_labels(table, options)):
            table, profile = with_own_answers(table, free, profile)
        labels, outputs = labels_and_outputs(table, free, member, profile, task)
        outputs = dict(sorted(outputs.items(), key=lambda each: each[0].startswith(INSIDER)))
        size = 8 * outputs[AUDITED].given.size * len(outputs)
        with within_budget(profile.runtime):
            require_memory(size, "The outputs", "Give fewer rows or reference models.")

        sides = np.flatnonzero(member), np.flatnonzero(~member)
        rows = np.concatenate(sides)
        values = np.stack([each.values[rows] for each in outputs.values()], axis=1)
        lots = _lots(values, labels(table)[rows], profile.seed)
        inputs = Records.unlabelled({"": torch.from_numpy(values), LOT: torch.from_numpy(lots)})
        used = tuple(name for each in outputs.values() for name in each.columns)
        others = table.arrow.drop_columns(profile.predictions.member)
        both = Attachment(profile, [Table(others.take(each), table.where) for each in sides], used)
        note = _note(outputs, [name for name in free if name not in used])
        dataset = both.dataset(inputs, Encoding(used, not_encoded, labels), task, [note])
        audited = outputs.pop(AUDITED)
        audited = replace(audited, given=audited.given[rows])
        references = tuple(name for name in outputs if not name.startswith(INSIDER))
        return cls(dataset, both.truth(dataset, ()), audited, references, labelled)

    def margins(self, model: int, rows: Ints) -> Floats:
        """The audited model is 0, and the reference models follow."""
        records = self.dataset.records[rows]
        return own_margins(self.dataset.task, records, model, self.labelled).numpy()


def own_margins(task: Task, records: Records, model: int, labelled: bool) -> torch.Tensor:
    """Without labels, how sure it is of its own answer. The audited model's would tell on it."""
    outputs = records.stored[:, model]
    return task.margins(outputs, records.labels if labelled else outputs.argmax(dim=1))


def has_labels(table: Table, options: DataOptions) -> bool:
    """A column that the user named has to be there, so its absence is an error elsewhere."""
    if options.label != DataOptions().label:
        return True
    return options.label in table.names and table.column(options.label).null_count < len(table)


def member_flags(table: Table, column: str) -> Flags:
    flag = "--set predictions.member=COLUMN"
    cells = np.array([plain_label(cell).strip().casefold() for cell in table.texts(column, flag)])
    if (odd := ~np.isin(cells, _MEMBER + _OTHER)).any():
        problem = f"has '{cells[odd.argmax()]}' in row {odd.argmax()} (counting from 0)"
        remedy = "Write 1 for a record that trained the model, and 0 for one that did not."
        raise table.fault(column, problem, remedy)
    member, fewest = np.isin(cells, _MEMBER), (FEWEST["--members"], FEWEST["--non-members"])
    if member.sum() < fewest[0] or (~member).sum() < fewest[1]:
        raise InputError(
            f"{table.where} has {member.sum():,} members and {(~member).sum():,} non-members, and "
            f"needs {fewest[0]} and {fewest[1]} or more.",
            GIVE_MORE,
        )
    return member


def _lots(values: Floats, labels: torch.Tensor, seed: int) -> Floats:
    """Drawn in the order of the content, so that the order of the rows does not matter."""
    order = np.argsort(Records(torch.from_numpy(values), labels).hashes, kind="stable")
    lots = np.empty(len(order))
    lots[order] = derive_rng(seed, "lots").random(len(order))
    return lots


def not_encoded(table: Table) -> torch.Tensor:
    raise InputError(f"There is no model to score {table.where}.", "Give only --predictions.")


def _note(outputs: dict[str, Outputs], unused: list[str]) -> str:
    audited, references = outputs[AUDITED], [name for name in outputs if name != AUDITED]
    words = f"The outputs are {listed(audited.columns)}, read as {audited.form}."
    words += f" Reference models: {listed(references)}." if references else ""
    return f"{words} Not used: {listed(unused)}." if unused else words
