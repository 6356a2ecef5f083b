"""The recipe that suits DP-SGD, from public facts alone.

A weight gathers noise of rate x clip x multiplier x sqrt(steps) / batch. At a given epsilon, that
depends on the length of the path, rate x clip x steps, and hardly on how the path is cut up. So the
path is made as long as the network can bear the noise of, and is taken in few steps on large
batches, for which the accountant asks the least noise.
"""

import math
import statistics
from collections.abc import Callable
from typing import Any

from cia_cli.plugin import Outline, Workload

from . import DpSgdOptions
from .accounting import separation

# Rate x clip in the first round. It is this long because the mean of clipped gradients is short.
_LONGEST_STEP = 2.5
# Long steps swing to and fro, so the model settles only if those of the last round are this short.
_LAST_STEP = 0.5
# A batch's records are all in memory, even where their gradients are taken in parts.
_LARGEST_BATCH = 1024
# Adam and pretrained models need many short steps, so their batches grow by this much only.
_GROWTH = 4
# Under noise, little of a step of Adam's follows the gradient, so a fine-tune's rate has to rise.
_FOR_ADAM = 10
# How much noise may widen the variance of what passes through one layer, and through them all.
_LAYER_GAIN, _WHOLE_GAIN = 1.65, 8
# Pretrained weights bear noise of this share of their own spread.
_OF_PRETRAINED = 0.1
# A path of fewer lengths of a weight's noise teaches little, and less noise then does better.
_TELLING_PATH = 250
# The user's own rate may bring this many times the bearable noise before the clip is lowered.
_LEEWAY = 1.5


def suited(
    options: DpSgdOptions,
    outline: Outline,
    is_free: Callable[[str], bool],
    noise: Callable[[Workload], float],
) -> dict[str, Any]:
    if options.noise == 0:
        return {}
    own, bearable = outline.training, _bearable(outline)
    is_sgd, has_free_rate = own.optimiser == "sgd", is_free("training.learning_rate")
    takes_long_steps = is_sgd and not outline.pretrained

    def changed(**wanted: object) -> Outline:
        return outline.with_training({k: v for k, v in wanted.items() if is_free(f"training.{k}")})

    rate = own.learning_rate
    if takes_long_steps and has_free_rate:
        outline = changed(momentum=0.0, schedule="cosine")
        step = min(_LONGEST_STEP, _LAST_STEP / outline.rate_factors[-1])
        rate = step / options.clip / _carried(outline)
    # With the user's own multiplier, other batches or epochs would give another epsilon.
    if options.noise is None and not outline.by_batch:
        largest = max(work.records for work in outline.workloads.values())
        batch = _GROWTH * own.batch_size
        if takes_long_steps:
            steps = _steps_a_round(options, outline, bearable / (rate * _carried(outline)))
            batches = 1 if is_free("training.batch_size") else math.ceil(largest / own.batch_size)
            outline = changed(local_epochs=min(max(round(steps / batches), 1), own.local_epochs))
            batch = math.ceil(largest / max(round(steps / outline.training.local_epochs), 1))
        outline = changed(batch_size=max(min(batch, largest, _LARGEST_BATCH), own.batch_size))
    if is_sgd:
        gathered, path = _gathered(outline, lambda work: noise(work) * work.batches / work.records)
        most = bearable * min(path / gathered / _TELLING_PATH, 1) ** 0.25 / gathered / options.clip
    else:
        # Adam's steps have the rate's length whatever the noise, so fewer of them may be longer.
        rate *= math.sqrt(outline.training.batch_size / own.batch_size)
        most = bearable / _gathered(outline, lambda _: 1)[0]
        if outline.pretrained:
            # A head alone has no later layer that its noise could upset.
            is_head = sum(each.ndim > 1 for each in outline.start.values()) == 1
            most = math.inf if is_head else max(most, rate)
            rate = _FOR_ADAM * own.learning_rate
    wanted = {f"training.{key}": value for key, value in outline.training}
    if options.delta * (records := sum(outline.sizes.values())) >= 1:
        # Such a delta would allow that whole records are given away.
        wanted["defence.dp-sgd.delta"] = 10.0 ** -(math.floor(math.log10(records)) + 1)
    if has_free_rate:
        wanted["training.learning_rate"] = _rounded(min(rate, most))
    elif is_sgd and rate > _LEEWAY * most:
        wanted["defence.dp-sgd.clip"] = _rounded(options.clip * most / rate)
    return wanted


def _bearable(outline: Outline) -> float:
    """The deviation of the noise that each weight may have gathered by the end.

    A layer with ReLU multiplies the variance of what passes through it by half of its inputs
    times its weights' variance (He et al., arXiv 1502.01852).
    """
    layers = [each for each in outline.start.values() if each.ndim > 1] or [
        each[None] for each in outline.start.values()
    ]
    variances = [float(each.float().square().mean()) for each in layers]
    if outline.pretrained and any(variances):
        return _OF_PRETRAINED * math.sqrt(statistics.median(filter(None, variances)))
    inputs = [each[0].numel() for each in layers]
    begun = statistics.median(n * each / 2 for n, each in zip(inputs, variances, strict=True))
    allowed = min(_LAYER_GAIN, _WHOLE_GAIN ** (1 / len(layers)))
    return math.sqrt(2 * max(allowed - begun, 0.1) / statistics.geometric_mean(inputs))


def _carried(outline: Outline) -> float:
    """By how much momentum, and a server that sums, lengthen a step at the most."""
    summed = len(outline.schedule[0]) if outline.by_batch else 1
    return summed / (1 - outline.training.momentum)


def _steps_a_round(options: DpSgdOptions, outline: Outline, noise_over_rate: float) -> float:
    """How many bring that much noise, where batches are so large that sampling gains nothing."""
    rounds, present = len(outline.schedule), len(outline.schedule[0])
    clients = outline.workloads.values()
    records = present * statistics.mean(work.records for work in clients)
    turns = rounds * present / len(clients)
    squares = sum(factor**2 for factor in outline.rate_factors)
    mu = separation(options.epsilon, options.delta)
    return noise_over_rate / options.clip * records * mu / math.sqrt(squares * present * turns)


def _gathered(outline: Outline, of_a_step: Callable[[Workload], float]) -> tuple[float, float]:
    """A weight's noise in the final model, and the length of the path, where rate x clip is 1."""
    training, each = outline.training, {}
    momentum = training.momentum if training.optimiser == "sgd" else 0
    for client, work in outline.workloads.items():
        # Momentum carries each gradient into the later steps of its round.
        later = range(1, work.batches * training.local_epochs + 1)
        carried = [(1 - momentum**steps) / (1 - momentum) for steps in later]
        carried = [_carried(outline)] if outline.by_batch else carried
        each[client] = of_a_step(work) * math.hypot(*carried), sum(carried)
    variance = path = 0.0
    for factor, participants in zip(outline.rate_factors, outline.schedule, strict=True):
        for client, share in outline.shares(participants).items():
            variance += (factor * share * each[client][0]) ** 2
            path += factor * share * each[client][1]
    return math.sqrt(variance), path


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")
