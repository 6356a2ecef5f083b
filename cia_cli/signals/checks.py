"""Tries a model on a few records, so that a mismatch or a void promise shows before any work."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from cia_cli.base.errors import InputError
from cia_cli.base.references import is_on_hub, is_reference, users_code
from cia_cli.base.runtime import Runtime
from cia_cli.core.records import IGNORED, MASK, Records, lengths_of
from cia_cli.core.task import FORMS, called
from cia_cli.core.weights import Weights
from cia_cli.models.architecture import build
from cia_cli.models.networks import NETWORKS
from cia_cli.schema.manifest import Architecture
from cia_cli.signals import outputs as signals
from cia_cli.tasks.catalogue import task_of

_RECORDS, _OF_A_LARGE_MODEL, _WILD = 64, 4, 100
_TOGETHER = 8


def outputs_of(
    architecture: Architecture, weights: Weights, records: Records, runtime: Runtime
) -> int:
    """The number of the model's outputs."""
    form = FORMS[architecture.labels]
    is_large = is_on_hub(architecture.name) or form.costly
    batch = records[: _OF_A_LARGE_MODEL if is_large else _RECORDS].to(runtime.device)
    network = build(architecture, weights, runtime)
    shape, name = tuple(batch.stored.shape[1:]), architecture.name
    remedy = "Check --model, and that --preprocess or --input gives what the model takes."
    if form.generates and not (is_reference(name) or is_on_hub(name)):
        raise InputError(f"{name} is no language model.", "Name one with --model hf:ID.")
    if batch.fields and not (is_reference(name) or is_on_hub(name)):
        raise InputError(
            f"The records have several tensors ({', '.join(batch.fields)}), and {name} takes one.",
            "Name a model of your own that takes them, with --model path.py:factory.",
        )
    if form.continuous and architecture.output != "logits":
        raise InputError(
            "model.output=probabilities is for classes and flags, and these labels are numbers.",
            "Leave it out.",
        )
    if is_on_hub(name) and records.name == "input_ids":
        _require_known_tokens(network, records, name)
    answer = partial(task_of(network).forward, network)
    with torch.no_grad(), users_code(f"Running {name} on records of shape {shape}", remedy):
        if form.tags:
            # The records may have a tag that the model lacks, which is reported as that.
            batch = replace(batch, labels=batch.labels.clamp_max(0))
        logits = answer(batch)
        if logits.ndim != 2 or len(logits) != len(batch):
            raise ValueError(f"it gave shape {tuple(logits.shape)} for {len(batch)} records")
        if not torch.allclose(logits, answer(batch), rtol=1e-4, atol=1e-5, equal_nan=True):
            raise InputError(
                f"{name} answers differently each time, even in evaluation mode.",
                "Switch off its randomness there, as with dropout(x, training=self.training).",
            )
        if form.causal:
            _require_causal(network, batch[:1], name)
        if form.generates:
            return 1
        if form.tags:
            return int(called(network, batch).shape[-1])
        if form.masks:
            answer = partial(_by_pixel, network)
            logits = answer(batch)
        known = name in NETWORKS or is_on_hub(name)
        if known or architecture.output != "logits" or form.continuous:
            return int(logits.shape[1])
        scales = (_WILD, -_WILD) if batch.inputs.is_floating_point() else (1,)
        wild = torch.cat([answer(replace(batch, stored=batch.inputs * each)) for each in scales])
    if _look_like_probabilities(logits, wild, one_class=form.exclusive):
        raise InputError(
            f"{name} gives probabilities. Taken for logits, they would hide a leak.",
            "Add --set model.output=probabilities, or leave out the last softmax or sigmoid.",
        )
    return int(logits.shape[1])


def require_sound_task(
    architecture: Architecture, weights: Weights, records: Records, runtime: Runtime
) -> None:
    """Tries a user's task, so that its fault is not blamed on the training or on an attack."""
    if not is_reference(architecture.task):
        return
    network, batch = build(architecture, weights, runtime), records[:_RECORDS]
    task, answers = task_of(network), signals.logits(network, batch, runtime)
    remedy = "`losses` must give one finite number a record, and `quality` one in all."
    with users_code(f"The task {architecture.task}", remedy):
        losses = task.losses(answers.float(), batch.labels)
        if (shape := tuple(losses.shape)) != (len(batch),):
            raise ValueError(f"its losses have shape {shape} for {len(batch)} records")
        for odd in batch.labels[~losses.isfinite()].tolist()[:1]:
            raise ValueError(f"its loss is not finite on the label {odd}")
        task.margins(answers, batch.labels)
        task.loss_gradients(answers, batch.labels)
        task.measure(answers, batch.labels)


def require_outputs(outputs: int, names: tuple[str, ...], architecture: Architecture) -> None:
    """A classifier may know more classes than the data has."""
    form = FORMS[architecture.labels]
    # Names give each tag's place only if none is missing.
    needs_all = form.columns or (form.tags and not all(map(str.isdecimal, names)))
    if outputs < len(names) or (outputs > len(names) and needs_all):
        remedy = "A factory that requires `classes` is told their number."
        if form.tags:
            remedy = """Or list the model's tags in order: --set 'data.classes=["O", "B-PER"]'."""
        raise InputError(
            f"{architecture.name} answers with {outputs} {form.outputs}, "
            f"and the data has {len(names)}.",
            f"Check --label and --task. {remedy}",
        )


def _require_known_tokens(network: Any, records: Records, name: str) -> None:
    known, tokens = network.config.get_text_config().vocab_size, records.stored
    known = len(getattr(network.get_input_embeddings(), "weight", range(known)))
    for odd in tokens[(tokens < 0) | (tokens >= known)][:1].tolist():
        raise InputError(
            f"The records have the token {odd:,}, and {name} knows {known:,} tokens.",
            "Use the tokenizer that it was trained with, and save that into the model's folder.",
        )


def _require_causal(network: nn.Module, record: Records, name: str) -> None:
    """A model that sees the token that it predicts has a loss that says nothing."""
    last = int((record.labels[0] >= 0).nonzero().max())
    changed = record.stored.clone()
    changed[0, last] = (changed[0, last] - 1).abs()
    answer = partial(task_of(network).forward, network)
    if not torch.allclose(answer(record), answer(replace(record, stored=changed)), atol=1e-3):
        raise InputError(
            f"{name} sees the tokens that it is to predict, as masked language models do.",
            "Name a causal language model, or give --task masked-language-model.",
        )


def _by_pixel(network: nn.Module, batch: Records) -> torch.Tensor:
    logits: torch.Tensor = called(network, batch)
    return logits.movedim(1, -1).flatten(0, -2)


def _look_like_probabilities(logits: torch.Tensor, wild: torch.Tensor, one_class: bool) -> bool:
    if not ((logits >= 0) & (logits <= 1)).all():
        return False
    if one_class and logits[:, 0].any():
        return bool(torch.allclose(logits.sum(dim=1), logits.new_ones(1), atol=1e-4))
    # A logit could lie in that range by chance, but not on wild inputs too.
    return bool(((wild >= 0) & (wild <= 1)).all())


def voids_privacy(
    architecture: Architecture, weights: Weights, records: Records, runtime: Runtime
) -> str | None:
    """What would void a promise of differential privacy, though every gradient is noised.

    It runs the model in training mode on batches that share only their first few records.
    """
    if architecture.name in NETWORKS:
        return None
    some = records[: 2 * _TOGETHER]
    shared = _widest(some)
    others = [row for row in range(len(some)) if row not in shared]
    size = len(others) // 2
    parts = others[:size], others[size : 2 * size], others[: size // 2]
    batches = [some[torch.tensor(shared + part)] for part in parts]
    answers, states = [], []
    for batch in batches:
        network = build(architecture, weights, runtime).train()
        with runtime.seeded(0), torch.no_grad():
            answers.append(task_of(network).forward(network, batch.to(runtime.device))[0])
        states.append(network.state_dict())
    for name, tensor in states[0].items():
        if not all(torch.equal(tensor, other[name]) for other in states[1:]):
            return f"its forward pass writes the records into {name}, which is sent without noise"
    if not torch.allclose(answers[0], answers[1], rtol=1e-3, atol=1e-4, equal_nan=True):
        return "its answer for one record depends on the others in the batch, so clipping fails"
    return None


def _widest(records: Records) -> list[int]:
    """The rows of the longest text and the longest answer, or else the first row.

    A batch is cut to those, and batches of different widths would draw different dropout.
    """
    tokens, labels, lengths = records.fields.get(MASK, records.inputs), records.labels, []
    if tokens.ndim == 2 and (MASK in records.fields or not tokens.is_floating_point()):
        lengths.append(lengths_of(tokens))
    if labels.ndim == 2:
        lengths.append((labels != IGNORED).sum(dim=1))
    return sorted({int(each.argmax()) for each in lengths}) or [0]
