"""Faults of a run that distort the figures of attacks on it."""

from collections.abc import Iterator, Sequence

from cia_cli.data.caveats import about_data
from cia_cli.federation.caveats import about_model, about_training
from cia_cli.runs.manifest import about_tampering
from cia_cli.schema.documents.premises import ON_ROUNDS, Caveat, Premise
from cia_cli.schema.specs import Spec
from cia_cli.sources.run_case import RunCase
from cia_cli.training.shadows import shadow_size

SEARCHED = Caveat.of(
    "searched",
    "The settings of this training were chosen by trials on the same private data. No epsilon "
    "covers that use of it, so keep the trials' figures private.",
)


def warnings_of(case: RunCase, on_stored_rounds: Sequence[Spec]) -> list[str]:
    """For a single attack, which has no table of premises, the unmet ones are warnings too."""
    views = {"model", *(spec.view for spec in on_stored_rounds)}
    unmet = (each for each in (*case.premises, *unstored(case)) if not each.holds)
    return [
        *(each.words for each in unmet if views & {*each.adversaries}),
        *(each.text for each in about_run(case, on_stored_rounds)),
    ]


def unstored(case: RunCase) -> Iterator[Premise]:
    """What the adversaries saw, and the run has not kept."""
    run = case.run
    keep = "Train with storage.keep_{}=all." if case.plan else "Train with a higher budget_gb."
    if not run.has_all_rounds:
        cause = f"the run stores {len(run.markers):,} of its {run.last_round:,} rounds"
        remedy = f"Attacks would find more in them all. {keep.format('rounds')}"
        yield Premise.of("view", "open", cause, remedy, adversaries=ON_ROUNDS)
    if not run.has_all_updates:
        kept = sum(bool(update.file) for marker in run.markers for update in marker.updates)
        sent = sum(len(marker.participants) for marker in run.markers)
        cause = f"the run stores {kept:,} of the {sent:,} updates"
        remedy = f"A server that keeps them all may learn more. {keep.format('updates')}"
        yield Premise.of("view", "open", cause, remedy, adversaries=("server",))


def about_run(case: RunCase, on_stored_rounds: Sequence[Spec]) -> Iterator[Caveat]:
    """Yields remarks on the run. `on_stored_rounds` lists the attacks that read it from disk."""
    yield from case.caveats
    yield from about_tampering(case.run.folder)
    yield from about_data(case.profile, case.dataset, case.truth)
    yield from about_training(case.profile, case.architecture)
    yield from about_model(case.dataset, case.truth, case.final)
    if case.profile.searched:
        yield SEARCHED
    if any(spec.view != "model" for spec in on_stored_rounds):
        yield from _about_rounds(case)
    if "weights" in case.offers and any("training_recipe" in s.granted for s in on_stored_rounds):
        yield from _about_shadows(case)


def _about_rounds(case: RunCase) -> Iterator[Caveat]:
    if case.profile.training.augment not in ("none", "flip"):
        yield Caveat.of(
            "augmentation",
            "The clients augment their records. Except on a small, undefended network, the attacks "
            "on updates try a sample of the views, and a higher `views` may find more.",
        )
    if case.layout.has_statistics:
        yield Caveat.of(
            "batch-norm",
            "The model has BatchNorm. Not every attack on updates allows for that, and none reads "
            "the statistics that clients send.",
        )


def _about_shadows(case: RunCase) -> Iterator[Caveat]:
    if not case.recipe.declared:
        yield Caveat.of(
            "guessed-recipe",
            "The shadow models are trained by a guess, as the run does not say how it was. "
            "--set training.KEY=VALUE brings them closer, and the attacks may then find more.",
        )
    for name in case.profile.defence.keys() - {use.name for use in case.recipe.defences.uses}:
        yield Caveat.of(
            "undefended-shadows",
            f"The shadow models train without the defence {name}, whose plugin is not loaded. An "
            "attacker who copies it too may learn more.",
        )
    pool, members = len(case.truth.rows("fit", member=False)), int(case.truth.member.sum())
    if (size := shadow_size(members, pool)) < members:
        cure = "more non-members avoid" if case.is_attached else "a lower split.members avoids"
        yield Caveat.of(
            "small-shadows",
            f"The attacker has only {pool:,} records, so each shadow trains on {size:,} "
            f"where the target had {members:,}. That weakens the attack; "
            f"{cure} it.",
        )
