"""Whoever has both a fine-tune and its public base can read the change between them."""

from collections.abc import Iterator

import torch

from cia_cli.base.references import is_on_hub
from cia_cli.checks.base import Inspection, check
from cia_cli.models.pretrained import TIMM_PREFIX
from cia_cli.schema.documents.premises import Premise
from cia_cli.sources.run_case import RunCase

# In a random matrix of these sizes, no direction is a fifth stronger than after a shuffle.
_NARROWEST, _SIDE, _STRONGER = 32, 256, 1.2


@check(reads="weights")
def public_base(inspection: Inspection) -> Iterator[Premise]:
    case, name = inspection.case, inspection.case.architecture.name
    recording, named = (
        case.run.manifest.recording,
        case.architecture.lora or case.profile.model.base,
    )
    if recording and recording.view == "model":
        cause = "the training may have begun from public weights"
        remedy = "Record the training, and put the limit on the adversary aggregate."
    elif named or is_on_hub(name) or name.startswith(TIMM_PREFIX) or _began_trained(case):
        cause = "the training began from weights that may be public"
        remedy = "Put the limit on the adversary aggregate, which holds that change and more."
    else:
        return
    cause += ". Whoever has those can read what the training changed, which these attacks do not"
    yield Premise.of("view", "open", cause, remedy, adversaries=("model",), vouch="no-base")


def _began_trained(case: RunCase) -> bool:
    if case.rounds[0].number > 1:
        return False
    start, generator = case.rounds[0].start(), torch.Generator().manual_seed(0)
    for name in (*case.layout.trained, *case.layout.frozen):
        matrix = torch.atleast_2d(start[name]).flatten(1)[:_SIDE, :_SIDE].float()
        shuffled = matrix.flatten()[torch.randperm(matrix.numel(), generator=generator)]
        own, usual = (torch.linalg.matrix_norm(m.view_as(matrix), 2) for m in (matrix, shuffled))
        if min(matrix.shape) >= _NARROWEST and own > _STRONGER * usual:
            return True
    return False
