"""Where an adapter's gradients are taken. While it learns slowly, one pass serves three rounds."""

from collections.abc import Callable, Sequence

from cia_cli.plugin import AttackContext, Records, Round

from .decay import Weights

_ROUNDS_SERVED, _MOST_CHANGE_IN_LOSS = 3, 0.1


def gradient_points(
    context: AttackContext, rounds: Sequence[Round], members: Records
) -> list[Callable[[], Weights] | None]:
    """For each round: the result of the first of its three, or None for its own start.

    A record's gradient turns as the model fits it, so the `members`' loss must be about the same.
    """
    if not (context.signals.is_adapted and len(members)):
        return [None] * len(rounds)
    points: list[Callable[[], Weights] | None] = []
    first = rounds[0]
    for round in rounds:
        first = first if round.number - first.number < _ROUNDS_SERVED else round
        here, there = (
            context.signals.losses(model(), members).mean() for model in (round.start, first.result)
        )
        points.append(first.result if abs(here - there) < _MOST_CHANGE_IN_LOSS * here else None)
    return points
