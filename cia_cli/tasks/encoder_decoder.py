"""Writing an answer to a text, as T5 and BART do."""

import torch
from torch import Tensor, nn

from cia_cli.core.records import IGNORED, MASK, Records, lengths_of
from cia_cli.core.task import called
from cia_cli.tasks.language_model import LanguageModel, token_outputs


class EncoderDecoder(LanguageModel):
    """A record is one row of tokens: the encoder's input, and then the answer, which has labels.

    That is how a causal model holds a prompt and its answer, so all that reads those reads these.
    """

    labels = "answers"

    def forward(self, network: nn.Module, batch: Records) -> Tensor:
        scored, width = batch.labels != IGNORED, batch.labels.shape[1]
        starts, places = scored.int().argmax(dim=1), torch.arange(width, device=scored.device)
        longest = int((lengths_of(scored) - starts).max())
        padded = nn.functional.pad(batch.labels, (0, longest), value=IGNORED)
        answers = padded.gather(1, starts[:, None] + places[:longest])
        mask = batch.fields.get(MASK, 1) * (places < starts[:, None]).long()
        # The model makes its decoder's input of the labels, each family in its own way.
        fed = Records(batch.stored, answers, {MASK: mask, "labels": answers}, "input_ids")
        return token_outputs(called(network, fed)[answers != IGNORED], batch.labels[:, 1:])
