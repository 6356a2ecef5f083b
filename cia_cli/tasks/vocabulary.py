"""What a language model's logits say of each token, a few tokens at a time.

All of a text's logits would take more memory than the rest of a pass.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

# In logits. A processor multiplies many rows at once, and sums few, which stay in its cache.
_MULTIPLIED, _SUMMED_ON_CPU = 2**25, 2**19


def of_logits(logits: Tensor, tokens: Tensor) -> Tensor:
    """Tokens x 3: the log-probability, its z-score, and whether it is the likeliest.

    In a pass that takes gradients, the last two are left at 0.
    """
    if torch.is_grad_enabled():
        own = logits.float().log_softmax(dim=1).gather(1, tokens[:, None])
        return nn.functional.pad(own, (0, 2))
    size = _rows(logits)
    return torch.cat(list(map(_standing, logits.split(size), tokens.split(size))))


def of_states(states: Tensor, head: nn.Linear, tokens: Tensor) -> Tensor:
    """The same, from the `states` that the `head` takes. The head itself gets no gradient."""
    weight, bias = head.weight.detach(), None if head.bias is None else head.bias.detach()
    device = states.device.type
    if torch.is_autocast_enabled(device) and weight.dtype == torch.float32:
        weight = _rounded(head, torch.get_autocast_dtype(device))
    size, parts = max(_MULTIPLIED // len(weight), 1), []
    with torch.autocast(device, enabled=False):
        for some, theirs in zip(states.split(size), tokens.split(size), strict=True):
            if torch.is_grad_enabled():
                own = _LogProbabilities.apply(some, weight, bias, theirs)
                parts.append(nn.functional.pad(own, (0, 2)))
            else:
                parts.append(of_logits(_exact_logits(some, weight, bias), theirs))
    return torch.cat(parts)


class _LogProbabilities(torch.autograd.Function):
    """Takes the gradient at the states in the forward pass, so that no logits need be saved."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, bias: Tensor, tokens: Tensor) -> Tensor:
        logits, own = _logits(states, weight, bias), []
        size = _rows(logits)
        for some, column in zip(logits.split(size), tokens[:, None].split(size), strict=True):
            log_probabilities = some.log_softmax(dim=1, dtype=torch.float32)
            own.append(log_probabilities.gather(1, column))
            # p - 1 would round to 0 on the tokens that the model knows best.
            some.copy_(log_probabilities.exp_().scatter_(1, column, own[-1].expm1()))
        ctx.save_for_backward((logits @ weight).to(states.dtype))
        return torch.cat(own)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, errors: Tensor) -> tuple[Tensor | None, ...]:
        (slopes,) = ctx.saved_tensors
        return (-errors * slopes).to(slopes.dtype), None, None, None


def _logits(states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    bias = bias if bias is None else bias.to(weight)
    return nn.functional.linear(states.to(weight), weight, bias)


def _exact_logits(states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """16 bits would blur a loss, so such a head is widened, a part at a time."""
    if weight.element_size() > 2:
        return _logits(states, weight, bias)
    parts = weight.split(max(_MULTIPLIED // weight.shape[1], 1))
    logits = torch.cat([_logits(states, part.float(), None) for part in parts], dim=1)
    return logits if bias is None else logits.add_(bias)


def _rounded(head: nn.Linear, dtype: torch.dtype) -> Tensor:
    """Less its mean row, which changes no probability. GPT-2's logits lie near -100 otherwise."""
    if (key := f"_cia_weight_in_{dtype}") not in vars(head):
        vars(head)[key] = (head.weight - head.weight.mean(dim=0)).detach().to(dtype)
    rounded: Tensor = vars(head)[key]
    return rounded


def _rows(logits: Tensor) -> int:
    return max((_SUMMED_ON_CPU if logits.is_cpu else _MULTIPLIED) // logits.shape[1], 1)


def _standing(logits: Tensor, tokens: Tensor) -> Tensor:
    """The z-score is under the model's own distribution."""
    log_probabilities = logits.log_softmax(dim=1, dtype=torch.float32)
    exact = log_probabilities.gather(1, tokens[:, None])[:, 0]
    is_first = exact >= log_probabilities.amax(dim=1)
    log_probabilities.clamp_min_(-80)  # A banned token has minus infinity.
    weighted = log_probabilities.exp().mul_(log_probabilities)
    mean = weighted.sum(dim=1)
    variance = weighted.mul_(log_probabilities).sum(dim=1) - mean.square()
    z = (exact.clamp_min(-80) - mean) / variance.clamp_min(1e-12).sqrt()
    return torch.stack([exact, z, is_first.to(z)], dim=1)
