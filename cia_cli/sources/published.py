"""What the holder of a model has besides: the base that it began from, and its checkpoints."""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from cia_cli.base.errors import InputError
from cia_cli.base.hashing import derive_rng, digest
from cia_cli.base.references import HUB_PREFIX, is_on_hub, is_reference
from cia_cli.core.stream import held
from cia_cli.core.truth import Role, Truth
from cia_cli.core.weights import Weights, half_type, unchanged
from cia_cli.models.architecture import initial_weights
from cia_cli.models.bases import base_weights, is_public
from cia_cli.models.pretrained import TIMM_PREFIX
from cia_cli.schema.documents.premises import Fact
from cia_cli.sources.run_case import Base, RunCase

ENOUGH_OWN, ENOUGH_NON_MEMBERS = 3000, 5000
"""The own records that the attack on a change can use, and about what it takes to have them."""
FIRST_RECORDED = "the first recorded model"
_KEPT: dict[Role, int] = {"evaluate": 700, "calibrate": 1200}
# Fine-tuning leaves a matrix's correlation with its start near 1, and another training's is near 0.
_NEAR = 0.5
# In a random matrix of these sizes, no direction is a fifth stronger than after a shuffle.
_NARROWEST, _SIDE, _STRONGER = 32, 256, 1.2
_RANDOM_HALF = re.compile("lora_A|lora_embedding_B")


class _UnfitError(Exception):
    """Says why the base is not the one that the training began from."""


def with_published(case: RunCase) -> RunCase:
    if "weights" not in case.offers:
        return case
    if case.is_finished and len(case.rounds) > 1:
        # The best checkpoint may be the release, and training went on after it.
        distinct = {digest(round.result()): round.result for round in case.rounds}
        case = replace(case, checkpoints=tuple(distinct.values()) * (len(distinct) > 1))
    try:
        case = replace(case, base=_base_of(case))
    except _UnfitError as error:
        case = replace(case, unfit_base=str(error))
    return replace(case, truth=_with_more_own(case)) if "change" in case.offers else case


def as_vouched(case: RunCase, vouched: frozenset[Fact]) -> RunCase:
    """The user can say that nobody else has a base, unless it is on a hub."""
    is_private = "no-base" in vouched and case.base and not case.base.is_public
    return replace(case, base=None, private_base=True) if is_private else case


def require_fitting_base(case: RunCase) -> None:
    if case.unfit_base:
        raise InputError(
            f"{case.unfit_base[0].upper()}{case.unfit_base[1:]}.",
            "Give --base the weights that the training began from, in the same version.",
        )


def _base_of(case: RunCase) -> Base | None:
    architecture, named = case.architecture, case.profile.model.base
    first = (case.checkpoints[0] if case.checkpoints else case.rounds[-1].result)()
    in_library = is_on_hub(architecture.name) or architecture.name.startswith(TIMM_PREFIX)
    if architecture.has_adapter:
        return _base(case, architecture.name, _always_made(case), first, surely_public=True)
    if named:
        held_there = base_weights(architecture, named)
        public = _near(named, held_there, first, case)
        if is_reference(architecture.name):  # The user's own adapter begins at zero.
            public = {n: t for n, t in _always_made(case).items() if not t.any()} | public
        return _base(case, named, public, first, is_public(named))
    if architecture.saved or case.profile.model.lost_base:
        return None
    start = None if case.is_finished or case.rounds[0].number > 1 else case.rounds[0].start()
    if in_library or (
        is_reference(architecture.name) and (not start or _looks_trained(case, start))
    ):
        # A library's model may be out of reach, or may only have lent its architecture.
        with suppress(InputError, _UnfitError):
            public = _near(architecture.name, _always_made(case), first, case)
            if _entries(public) > _entries(first) / 2 and (
                in_library or _looks_trained(case, public)
            ):
                surely = in_library and is_public(architecture.name)
                return _base(case, architecture.name, public, first, surely)
    if start and _looks_trained(case, start):
        return Base(FIRST_RECORDED, case.rounds[0].start, is_public=False)
    return None


def _always_made(case: RunCase) -> Weights:
    """What the model's own code makes the same each time, as it does with weights that it loads."""
    one, other = (initial_weights(case.architecture, seed, case.runtime) for seed in (0, 1))
    same = unchanged(one, other)
    # An embedding is loaded but for the rows of added tokens.
    for name in (name for name in one if name not in same and one[name].ndim == 2):
        rows = int((one[name] == other[name]).all(dim=1).cumprod(0).sum())
        if rows > len(one[name]) / 2:
            same[name] = one[name][:rows]
    return same


def _near(name: str, base: Weights, first: Weights, case: RunCase) -> Weights:
    """The base's layers from which the `first` published model's came. A new head is not one."""
    # Tokens may have been added or dropped, so a matrix need only have the same columns.
    alike = {n: t[: len(first[n])] if t.ndim else t for n, t in base.items()}
    alike = {n: t.to(first[n].dtype) for n, t in alike.items() if t.shape[1:] == first[n].shape[1:]}
    near = {n: t for n, t in alike.items() if t.ndim > 1 and _is_near(t, first[n][: len(t)])}
    if (share := _entries(near) / max(_entries({n: first[n] for n in base}), 1)) <= 1 / 2:
        raise _UnfitError(
            f"the weights did not come from the base {_shown(name)}, since only {share:.0%} of "
            "those that both have lie near it"
        )
    new = {n.rpartition(".")[0] for n in base if first[n].ndim > 1 and n not in near}
    public = {n: t for n, t in alike.items() if n.rpartition(".")[0] not in new}
    if all(
        n in public and _as_published(public[n], first[n]).equal(first[n])
        for n in case.layout.trained
    ):
        cause = f"the base {_shown(name)} is the fine-tune itself, or one of its checkpoints"
        raise _UnfitError(cause)
    return public


def _is_near(start: torch.Tensor, end: torch.Tensor) -> bool:
    """A constant, such as the zeros of an adapter, cannot be told from any other start."""
    start, end = ((each.float() - each.float().mean()).flatten() for each in (start, end))
    return not start.any() or bool(torch.cosine_similarity(start, end, dim=0) > _NEAR)


def _as_published(start: torch.Tensor, end: torch.Tensor) -> torch.Tensor:
    """Rows that were added began at random, and so stay as they are.

    Against an exact start, the rounding of a release in 16 bits would pass for a change.
    """
    if end.any() and (half := half_type(end)):
        start = start.to(half).to(end.dtype)
    return torch.cat([start, end[len(start) :]]) if start.shape != end.shape else start


def _base(case: RunCase, name: str, public: Weights, first: Weights, surely_public: bool) -> Base:
    new = tuple(n for n in case.layout.trained if n not in public and not _RANDOM_HALF.search(n))
    whole = first | {n: _as_published(t, first[n]) for n, t in public.items()}
    is_exact = not new and all(t.shape == first[n].shape for n, t in public.items())
    return Base(_shown(name), held(case.layout.tied(whole)), surely_public, new, is_exact)


def _shown(name: str) -> str:
    """A report does not give folders away."""
    return (
        name
        if is_public(name) and not is_reference(name)
        else Path(name.removeprefix(HUB_PREFIX)).name
    )


def _entries(weights: Weights) -> int:
    return sum(each.numel() for each in weights.values() if each.ndim > 1)


def _looks_trained(case: RunCase, weights: Weights) -> bool:
    generator = torch.Generator().manual_seed(0)
    for name in (*case.layout.trained, *case.layout.frozen):
        if name not in weights:
            continue
        matrix = torch.atleast_2d(weights[name]).flatten(1)[:_SIDE, :_SIDE].float()
        shuffled = matrix.flatten()[torch.randperm(matrix.numel(), generator=generator)]
        own, usual = (torch.linalg.matrix_norm(m.view_as(matrix), 2) for m in (matrix, shuffled))
        if min(matrix.shape) >= _NARROWEST and own > _STRONGER * usual:
            return True
    return False


def _with_more_own(case: RunCase) -> Truth:
    """The attack on a change gains much by own records, so it gets what the figures can spare."""
    role = case.truth.role.copy()
    rng = derive_rng(case.profile.seed, "own records")
    for name, kept in _KEPT.items() if case.is_attached else ():
        rows = case.rows(name, member=False)
        wanted = min(
            ENOUGH_OWN - int(((role == "fit") & ~case.truth.member).sum()), len(rows) - kept
        )
        _, unit, sizes = np.unique(case.units[rows], return_inverse=True, return_counts=True)
        order = rng.permutation(len(sizes))
        role[rows[np.isin(unit, order[sizes[order].cumsum() <= wanted])]] = "fit"
    return replace(case.truth, role=role)
