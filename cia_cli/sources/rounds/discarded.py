"""Rounds of which the server made no new model, or whose result the recorder was not told."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from cia_cli.base.errors import listed
from cia_cli.core.stream import Round
from cia_cli.runs.reader import Run
from cia_cli.schema.documents.premises import ON_ROUNDS, Caveat, Premise

_END_IT = (
    "End every round with end_round. If the server discards one, give the model that it keeps."
)


def marked(rounds: Sequence[Round], at_server: bool) -> list[Round]:
    """If the recorder saw no reply, a change is the server's own, as a return to its best model."""
    return [replace(r, discarded=True) if at_server and not r.participants else r for r in rounds]


def about_discarded(rounds: Sequence[Round]) -> Iterator[Caveat]:
    if numbers := [str(r.number) for r in rounds if r.discarded and (r.updates or r.mean)]:
        yield Caveat.of(
            "discarded-rounds",
            f"The server kept its model in round {listed(numbers)}. It saw what the clients sent "
            "there, so that is attacked too.",
        )


def unended(run: Run) -> Iterator[Premise]:
    *earlier, last = run.markers
    if numbers := [str(marker.number) for marker in earlier if not marker.ended]:
        cause = f"round {listed(numbers)} was not ended, and the next starts from another model"
        yield Premise.of("view", "open", cause, _END_IT, adversaries=ON_ROUNDS)
    if not last.ended:
        cause = (
            f"the result of round {last.number} is not known, so the final model may be a later one"
        )
        # Whoever has the round's updates learns nothing more from its result.
        others = ("model", "participant") if last.updates else ("model", *ON_ROUNDS)
        at_server = run.manifest.recording and run.manifest.recording.at_server
        remedy = "Have the server save its final model." if at_server else _END_IT
        yield Premise.of("view", "open", cause, remedy, adversaries=others)
