"""Faults of a run that distort the figures of attacks on it."""

from collections.abc import Iterator, Sequence

from cia_cli.data.caveats import about_data
from cia_cli.federation.caveats import about_model, about_training
from cia_cli.runs.tampering import about_tampering
from cia_cli.schema.specs import Spec
from cia_cli.sources.run_case import RunCase
from cia_cli.training.shadows import shadow_size


def about_run(case: RunCase, on_stored_rounds: Sequence[Spec]) -> Iterator[str]:
    """An attack that follows the whole training is not among `on_stored_rounds`."""
    yield from case.cautions
    yield from about_tampering(case.run.folder)
    for problem in case.problems:
        yield problem.words
    yield from about_data(case.profile, case.dataset, case.truth)
    yield from about_training(case.profile, case.architecture)
    yield from about_model(case.dataset, case.truth, case.final)
    if any(spec.view != "model" for spec in on_stored_rounds):
        yield from _about_rounds(case)
    kept = [update.file is not None for marker in case.run.markers for update in marker.updates]
    if any(spec.view == "server" for spec in on_stored_rounds) and not all(kept):
        yield (
            f"The run stores {sum(kept):,} of the {len(kept):,} updates (storage.keep_updates). "
            "A server that keeps them all may learn more."
        )
    if case.has_model and any("training_recipe" in spec.granted for spec in on_stored_rounds):
        yield from _about_shadows(case)


def _about_rounds(case: RunCase) -> Iterator[str]:
    if len(case.rounds) < case.run.last_round:
        yield (
            f"The run stores {len(case.rounds):,} of its {case.run.last_round:,} rounds. Attacks "
            "that follow the rounds would find more in them all."
        )
    if case.profile.training.augment != "none":
        yield (
            "The clients augment their records, and the attacks on updates try only a few views "
            "of each. With more (--set membership.trajectory.views=N) they may find more."
        )
    if case.layout.has_statistics:
        yield (
            "The model has BatchNorm. Of the attacks on updates, only trajectory and its aggregate "
            "and participant forms allow for that. None reads the statistics that clients send."
        )


def _about_shadows(case: RunCase) -> Iterator[str]:
    if not case.recipe.declared:
        yield (
            "The shadow models are trained by a guess, as the run does not say how it was. "
            "--set training.KEY=VALUE brings them closer, and the attacks may then find more."
        )
    for name in case.profile.defence.keys() - {use.name for use in case.recipe.defences.uses}:
        yield (
            f"The shadow models train without the defence {name}, whose plugin is not loaded. An "
            "attacker who copies it too may learn more."
        )
    pool, members = len(case.truth.rows("fit", member=False)), int(case.truth.member.sum())
    if (size := shadow_size(members, pool)) < members:
        own = case.profile.records.members
        yield (
            f"The attacker has only {pool:,} records, so each shadow trains on {size:,} "
            f"where the target had {members:,}. That weakens the attack; "
            f"{'more non-members avoid' if own else 'a lower split.members avoids'} it."
        )
