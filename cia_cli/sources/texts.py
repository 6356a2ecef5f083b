"""Settles how the user's texts are fed to a model from the hub that was trained elsewhere."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from cia_cli.base.arrays import Floats
from cia_cli.base.hub import Parts, from_hub
from cia_cli.base.runtime import Runtime
from cia_cli.core.records import Records
from cia_cli.core.weights import Weights
from cia_cli.data.attached import Attachment
from cia_cli.data.dataset import Dataset
from cia_cli.data.encoders.tokens import Tokens
from cia_cli.data.fitting import TextEncoder
from cia_cli.models.architecture import build, initial_weights, skeleton
from cia_cli.models.pretrained import parts_of
from cia_cli.schema.documents.premises import Premise
from cia_cli.schema.manifest import Architecture
from cia_cli.signals.outputs import logits
from cia_cli.sources.formats import SAMPLE, Trial

# Few trainings see more of a record, and attention's memory grows with the square.
_MOST_TOKENS = 4096
# The room to spare takes a canary, and shows that no record was cut.
_WIDTH_STEP = 32


def needed_width(encoder: TextEncoder, attachment: Attachment, parts: Parts) -> int:
    """As many tokens as the longest record has, within the model's context."""
    most = min(parts.context or _MOST_TOKENS, _MOST_TOKENS)
    wide = replace(encoder, most=most)
    longest = max(len(row["input_ids"]) for side in attachment.sides for row in wide.rows(side))
    return min((longest // _WIDTH_STEP + 1) * _WIDTH_STEP, most)


def added_tokens(architecture: Architecture) -> Iterator[Premise]:
    """The base's tokenizer would cut up the words that the training had tokens of its own for."""
    parts = parts_of(architecture)
    if not parts.saved or parts.is_saved("AutoTokenizer"):
        return
    network: Any = skeleton(architecture)
    rows, known = len(network.get_input_embeddings().weight), len(parts.tokenizer())
    # Many a base has spare rows itself.
    if known < rows != from_hub("AutoConfig", parts.model).get_text_config().vocab_size:
        cause = (
            f"the model's embedding was resized to {rows:,} tokens and saved without a tokenizer, "
            f"so the records were read with its base's, which knows {known:,}"
        )
        remedy = "Save the trainer's tokenizer into the model's folder, and audit that again."
        yield Premise.of("model", "open", cause, remedy)


def trial_of(
    attachment: Attachment,
    dataset: Dataset,
    clients: tuple[str, ...],
    architecture: Architecture,
    weights: Weights,
    encoder: Tokens,
) -> Trial:
    """On records that only serve to fit and select, whichever format is chosen."""
    truth, runtime = attachment.truth(dataset, clients), Runtime.create(attachment.profile.runtime)
    dealt, samples = attachment.as_dealt(dataset), []
    for side, first in zip(attachment.sides, (0, dataset.train_size), strict=True):
        rows = dealt.in_content_order(truth.rows("fit", "select", member=not first))[:SAMPLE]
        samples.append(replace(side, arrow=side.arrow.take(rows - first)))

    def scores(network: torch.nn.Module, records: Records) -> Floats:
        return logits(network, records, runtime)[:, ::3].numpy()

    tuned, base = partial(scores, build(architecture, weights, runtime)), None
    start = initial_weights(architecture, 0, runtime)
    if not all(tensor.equal(weights[name]) for name, tensor in start.items()):
        base = partial(scores, build(architecture, start, runtime))
    return Trial(encoder, samples[0], samples[1], tuned, base)
