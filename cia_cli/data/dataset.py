"""A whole data set, as it is before the split."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from cia_cli.base.arrays import Flags, Ints
from cia_cli.base.hashing import digest
from cia_cli.core.records import Records
from cia_cli.core.task import Task
from cia_cli.data.encoding import Encoding
from cia_cli.data.table import Table


@dataclass(frozen=True, eq=False)
class Dataset:
    """The rows of the training part, then those of the test part if the source has one."""

    records: Records
    classes: tuple[str, ...]
    """The names of the classes, flags or numbers."""
    train_size: int
    sites: tuple[str, ...] | None = None
    """The client column's value for each row. A test part need not have the column."""
    groups: NDArray[np.str_] | None = None
    """Rows with the same value, such as one person's, share a role."""
    has_property: Flags | None = None
    words: tuple[str, ...] | None = None
    """The vocabulary, if the records are text."""
    left_out: Flags | None = None
    canaries: Flags | None = None
    """Rows that were mislabelled on purpose. They are left out of the split."""
    notes: tuple[str, ...] = ()
    tables: tuple[Table, ...] = ()
    """Its rows as they were read, if the inputs are several columns."""
    unlabelled: bool = False
    """Whether the records of unknown membership came without labels, and so have blank ones."""
    group_column: str | None = None
    """The column behind `groups`, whether the user named it or it was found."""
    repeating: tuple[str, ...] = ()
    """Columns that repeat as an identifier does, and whose rows `groups` does not keep together."""
    encoding: Encoding = field(kw_only=True)
    """Turns another table into records of the same kind."""
    task: Task = field(kw_only=True)

    @cached_property
    def label_groups(self) -> Ints:
        """Each record's class, or the group of labels that stands for one."""
        return self.task.groups(self.records.labels, self.records.labels[: self.train_size])

    @property
    def group_names(self) -> Sequence[str]:
        return self.task.group_names(self.classes)

    @cached_property
    def fingerprint(self) -> str:
        sites = self.sites and self.sites[: self.train_size]
        # Only what is there, so that the fingerprints in older runs still match.
        further = (self.groups, self.has_property, self.left_out)
        extras = [each.tolist() for each in further if each is not None]
        return digest(self.records.fingerprint, self.classes, self.train_size, sites, *extras)

    @cached_property
    def content_rank(self) -> Ints:
        """Each record's place when sorted by a hash of its content. Copies share a place.

        Work done in this order does not depend on the order of the rows, and the order says
        nothing about which records are members.
        """
        return np.unique(self.records.hashes, return_inverse=True)[1]

    @property
    def people(self) -> NDArray[np.str_] | Ints:
        """Whose each row is. Without groups, a record's copies are taken to be one person's."""
        return self.content_rank if self.groups is None else self.groups

    def in_content_order(self, rows: Ints) -> Ints:
        return rows[np.argsort(self.content_rank[rows], kind="stable")]

    def select(self, rows: Ints) -> Records:
        """Those rows' records, in content order."""
        return self.records[self.in_content_order(rows)]
