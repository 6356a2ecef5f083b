"""A class for each word. A record's loss is the mean cross-entropy of its tagged tokens."""

import torch
from torch import Tensor, nn

from cia_cli.core.held_out import Figures, HeldOut
from cia_cli.core.records import IGNORED, Records
from cia_cli.core.task import called
from cia_cli.schema.metrics import OF_TAGS
from cia_cli.stats.intervals import share_by_group
from cia_cli.tasks.metrics import log_loss, share_of
from cia_cli.tasks.segmentation import Segmentation


class TokenClassification(Segmentation):
    """The outputs are the logarithm of the loss, and the number of tags that the model gets right.

    Records are grouped as pictures with masks are, by the rarest class that they show.
    """

    labels = "tags"
    quality_name = "token accuracy"
    metrics = OF_TAGS

    def forward(self, network: nn.Module, batch: Records) -> Tensor:
        logits = called(network, batch).double()
        if logits.ndim != 3:
            raise ValueError(f"it gave shape {tuple(logits.shape)}, not records x tokens x tags")
        labels = batch.labels[:, : logits.shape[1]]
        # From the margin, since the loss of a tag that is learnt well would round to 0.
        column = labels.clamp_min(0)[..., None]
        others = logits.scatter(2, column, -torch.inf).logsumexp(dim=2)
        each = nn.functional.softplus(others - logits.gather(2, column)[..., 0])
        total = each.where(labels != IGNORED, 0).sum(dim=1)
        loss = total / (batch.labels != IGNORED).sum(dim=1).clamp_min(1)
        right = (logits.argmax(dim=2) == labels).sum(dim=1)
        return torch.stack([(loss + torch.finfo(torch.float32).tiny).log(), right], dim=1).float()

    def quality(self, outputs: Tensor, labels: Tensor) -> float:
        return float(outputs[:, 1].sum() / (labels != IGNORED).sum())

    def figures(self, held: HeldOut) -> Figures:
        right, tagged = held.outputs[:, 1].numpy(), (held.labels != IGNORED).sum(dim=1).numpy()
        return log_loss(self, held) | {
            "token_accuracy": share_of(right, tagged, held.groups),
            "exact_match": share_by_group(right == tagged, held.groups),
        }

    def baseline(self, labels: Tensor) -> float:
        tags = labels[labels != IGNORED]
        return int(tags.bincount().max()) / len(tags)
