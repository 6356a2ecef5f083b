"""Confirms the search's choice by a full audit of a fresh training, and writes its profile."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli_w

from cia_cli.base.errors import DivergenceError
from cia_cli.base.files import write_atomically
from cia_cli.base.hashing import digest
from cia_cli.base.progress import Listener, Note
from cia_cli.federation.plan import Plan
from cia_cli.schema.documents.premises import Fact
from cia_cli.schema.documents.protect import MOST_CONFIRMATIONS, Confirmation, SearchTrial
from cia_cli.schema.profile import TrainingOptions, load_profile
from cia_cli.verdict.limits import is_on_quality
from cia_cli.workflows.audit import audit
from cia_cli.workflows.cells import steps_of
from cia_cli.workflows.protect.aims import Aims
from cia_cli.workflows.protect.choice import Standing, leader, nearest
from cia_cli.workflows.protect.trial import guarantee_of, leak_of

PROFILE = "profile.toml"
# In standard deviations of the scores: what a trial can be off by, and a step towards safety.
_DOUBT, _SAFER = 0.25, 0.03


@dataclass(frozen=True)
class Confirmer:
    original: Plan
    aims: Aims
    vouched: frozenset[Fact]
    folder: Path
    progress: Listener

    def confirmations(
        self, table: Sequence[Standing], earlier: Sequence[Confirmation]
    ) -> Iterator[Confirmation]:
        """The leader's. If that does not pass, a safer one's, and so on.

        One that an `earlier` command made counts, and is not made again.
        """
        for failed in (each for each in earlier if not each.passed):
            table = self._instead(table, failed)
        left = MOST_CONFIRMATIONS - sum(not each.passed for each in earlier)
        while left > 0 and (best := leader(table, self.aims) or nearest(table)):
            if best.excess > _DOUBT:
                return
            made = next((each for each in earlier if each.settings == best.first.settings), None)
            try:
                yield (made := made or self._confirmed(best.first))
            except DivergenceError:
                table, left = [each for each in table if each is not best], left - 1
                continue
            if made.passed:
                return
            table, left = self._instead(table, made), left - 1

    def still_valid(self, stored: Sequence[Confirmation]) -> Iterator[Confirmation]:
        """With paths that hold from here. Other vouching changes all but a figure that is above."""
        for each in stored:
            is_settled = any(judged.outcome in ("above", "below") for judged in each.gate)
            if is_settled or each.vouched == sorted(self.vouched):
                run = self.folder / Path(each.run).name
                paths = {"run": str(run), "report": str(run / Path(each.report).name)}
                yield each.model_copy(update=paths)

    def profile_text(self, settings: dict[str, Any]) -> bytes:
        """With the whole recipe, so that no defence adapts any of it."""
        profile = load_profile(self.original.profile, settings)
        tables = profile.model_dump(mode="json", exclude_defaults=True, exclude_none=True)
        recipe = {key: getattr(profile.training, key) for key in TrainingOptions.model_fields}
        tables["training"] = {key: value for key, value in recipe.items() if value is not None}
        opening = {"description": "The training that `cia protect` chose.", "seed": profile.seed}
        # A seed alone would also decide the noise, and no epsilon would then hold.
        own = opening | {"seeded_noise": False, "searched": True}
        return tomli_w.dumps(own | tables | own).encode()

    def _confirmed(self, trial: SearchTrial) -> Confirmation:
        aims, name = self.aims, f"confirmation-{digest(trial.settings)[:6]}"
        write_atomically(file := self.folder / f"{name}.toml", self.profile_text(trial.settings))
        self.progress(Note(f"Confirming trial {trial.number} by a full audit of a fresh training."))
        gates = {
            side: {each.name: each.value for each in aims.on_quality if each.fails == side}
            for side in ("above", "below")
        }
        found = audit(
            profile=file,
            out=self.folder / name,
            resume=True,
            fail_above={each.name: each.value for each in aims.on_leak} | gates["above"],
            fail_below=gates["below"],
            vouch=sorted(self.vouched),
            progress=steps_of(self.progress),
        )
        original, guarantee = self.original, guarantee_of(found.defences)
        plan = Plan.draw(load_profile(file, {}), original.dataset, stored=original.architecture)
        holds = not any(p.name == "privacy" and not p.holds for p in found.premises)
        file.unlink()
        return Confirmation(
            defence=trial.defence,
            settings=trial.settings,
            metrics=found.metrics,
            leakage={
                each.name: leak_of(each, found.adversaries, guarantee) for each in aims.on_leak
            },
            guarantee=guarantee,
            run=found.run,
            report=found.report,
            gate=found.gate,
            caveats=found.caveats,
            vouched=sorted(self.vouched),
            rests_on="guarantee" if holds and aims.is_proved_by(guarantee) else "attacks",
            handovers=plan.handovers,
        )

    def _instead(self, table: Sequence[Standing], failed: Confirmation) -> list[Standing]:
        """Those that might pass where that one did not."""
        own = [each for each in table if each.first.settings == failed.settings]
        others = [each for each in table if each not in own]
        unmet = [each for each in failed.gate if each.outcome != "within"]
        if all(is_on_quality(each.figure) for each in unmet):
            return [each for each in others if all(each.merit > it.merit for it in own)]
        if all(each.outcome == "not judged" for each in unmet) and not failed.guarantee:
            # A premise is open, which a guarantee may close.
            others = [each for each in others if each.first.guarantee] or others
        # The attacks that a trial lacks may suit one defence alone, so the others keep their place.
        most = min((each.excess for each in own), default=0) - _SAFER
        return [e for e in others if e.first.defence != failed.defence or e.excess <= most]
