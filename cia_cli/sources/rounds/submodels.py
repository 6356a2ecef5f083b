"""Sites with a lower rank or width train a smaller model, which gives other gradients.

With those of the global model, an attack finds a fraction of their members. So each size of site
gets a round of its own, in which all that it lacks is zero, and has no effect on the outputs.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from cia_cli.core.stream import Loader, Round, Submodel, Update
from cia_cli.core.weights import Weights
from cia_cli.schema.documents.premises import Caveat


def by_submodel(rounds: Sequence[Round]) -> tuple[Round, ...]:
    return tuple(each for round in rounds for each in _split(round))


def about_submodels(rounds: Sequence[Round]) -> Iterator[Caveat]:
    if any(update.submodel for round in rounds for update in round.updates):
        yield Caveat.of(
            "submodels",
            "Some sites train a lower rank or width. The attacks take the rest of the model to be "
            "zero for them, which is not exact if a layer normalises or scales by its width. A "
            "participant is taken not to know the others' sizes.",
        )


def _split(round: Round) -> list[Round]:
    groups: dict[str, list[Update]] = {}
    for update in round.updates:
        if update.submodel:
            groups.setdefault(update.submodel.key, []).append(update)
    whole = tuple(update for update in round.updates if not update.submodel)
    parts = [replace(round, updates=whole)] if whole or not groups else []
    for group in groups.values():
        part = group[0].submodel
        assert part is not None
        start, result = (partial(_cut, part, load) for load in (round.start, round.result))
        updates = tuple(replace(u, load=partial(_cut, part, u.load), submodel=None) for u in group)
        # The first names them all, since clients are listed in their order of appearance.
        names = tuple(update.client for update in group) if parts else round.participants
        parts.append(
            replace(round, start=start, result=result, participants=names, updates=updates)
        )
    return parts


def _cut(part: Submodel, load: Loader) -> Weights:
    model = load()
    return model | {name: model[name] * inside for name, inside in part.entries().items()}
