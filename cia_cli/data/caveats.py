"""Faults of a data set that distort the figures of any attack on it."""

import re
import unicodedata
from collections.abc import Iterator, Sequence

import numpy as np

from cia_cli.base.arrays import Flags
from cia_cli.base.references import is_on_hub
from cia_cli.core.records import MASK
from cia_cli.core.truth import Truth
from cia_cli.data.dataset import Dataset
from cia_cli.schema.documents.premises import Caveat
from cia_cli.schema.profile import Profile

_MANY_CLASSES = 20
_WHOLE = re.compile(r"-?\d+(\.0)?")


def related(dataset: Dataset, truth: Truth) -> Flags:
    """For each test record, whether its group also has a member."""
    scored = truth.rows("evaluate", "calibrate", member=False)
    if dataset.groups is None:
        return np.zeros(len(scored), dtype=bool)
    members = np.flatnonzero(truth.member & (truth.role != "planted"))
    return np.isin(dataset.groups[scored], dataset.groups[members])


def about_data(profile: Profile, dataset: Dataset, truth: Truth) -> Iterator[Caveat]:
    many = len(dataset.classes) > _MANY_CLASSES
    if many and profile.task is None and all(map(_WHOLE.fullmatch, dataset.classes)):
        yield Caveat.of(
            "many-classes",
            f"The labels are {len(dataset.classes):,} whole numbers, each taken for a class. "
            "If they measure something, use --task regression, and else --task classification.",
        )
    scored = truth.rows("evaluate", "calibrate", member=False)
    if copies := np.isin(dataset.content_rank[scored], dataset.content_rank[truth.member]).sum():
        yield Caveat.of(
            "copies",
            f"{copies:,} of the {len(scored):,} test records are copies of members. "
            "No attack can tell those apart, so the leak is understated.",
        )
    if profile.records.members and is_on_hub(profile.model.name):
        yield from _about_cut_texts(profile, dataset)
    yield from _spelt_twice("classes", dataset.classes)
    yield from _spelt_twice("clients", dataset.sites or ())
    if relatives := related(dataset, truth).sum():
        yield Caveat.of(
            "split-groups",
            f"{relatives:,} of the {len(scored):,} test records belong to a group that also has "
            "members. What is learnt about a group helps both, so the leak is understated.",
        )
    labels = dataset.label_groups
    if strangers := np.isin(labels[scored], labels[: dataset.train_size], invert=True).sum():
        yield Caveat.of(
            "unseen-classes",
            f"{strangers:,} of the {len(scored):,} test records have a class that no training "
            "record has. Their class alone shows them to be non-members.",
        )


def _about_cut_texts(profile: Profile, dataset: Dataset) -> Iterator[Caveat]:
    """Weights do not show how much of each text the user's training saw."""
    mask = dataset.records.fields.get(MASK)
    if mask is not None and not profile.data.preprocess and (cut := int(mask[:, -1].sum())):
        yield Caveat.of(
            "cut-texts",
            f"{cut:,} of the {len(mask):,} texts are cut at {mask.shape[1]:,} tokens. If the "
            "training saw more of them, the leak is understated: raise data.max_tokens.",
        )


def _spelt_twice(what: str, names: Sequence[str]) -> Iterator[Caveat]:
    first: dict[str, str] = {}
    for name in dict.fromkeys(names):
        plain = unicodedata.normalize("NFKC", name).casefold().strip(". \0")
        # Single letters differ by their case in earnest.
        if first.setdefault(plain, name) != name and len(plain) > 1:
            both = f"'{first[plain]}' and '{name}' count as two {what}."
            yield Caveat.of("spelling", f"{both} If they are one, merge them.")
            return
