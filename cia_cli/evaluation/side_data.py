"""What the threat model grants an attack beyond its view."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from cia_cli.base.errors import NotApplicableError
from cia_cli.base.progress import Listener
from cia_cli.base.runtime import Runtime
from cia_cli.core.records import Records
from cia_cli.evaluation import caveats
from cia_cli.evaluation.opening import Subject
from cia_cli.schema.documents.attacks import SideData
from cia_cli.schema.specs import Spec
from cia_cli.threat.context import Granted
from cia_cli.training.shadows import Recipe, ShadowTrainer, shadow_size

_SHADOWS_ON_GPU = 100
_SHADOWS_ON_CPU = 8
# Shadows stop at the target's loss, so for a training of unknown length this is only a bound.
_GUESSED_ROUNDS = 20


@dataclass(frozen=True)
class Grants:
    subject: Subject
    runtime: Runtime
    listener: Listener

    def to(self, spec: Spec) -> Granted:
        dataset, truth = self.subject.dataset, self.subject.truth
        own, known = (
            dataset.select(truth.rows("fit", member=member)) if grant in spec.granted else None
            for grant, member in (("own_records", False), ("known_members", True))
        )
        if known is not None and not len(known):
            raise NotApplicableError(
                f"The attack '{spec.name}' needs known members, and the run has none to spare.",
                "Train a run in which the clients hold more records.",
            )
        shadows = self._shadows(own) if own and "training_recipe" in spec.granted else None
        return Granted(own, known, shadows)

    def listed(self, spec: Spec) -> list[SideData]:
        sizes = {
            "own_records": len(self.subject.truth.rows("fit", member=False)),
            "known_members": len(self.subject.truth.rows("fit", member=True)),
        }
        return [SideData(name=grant, records=sizes.get(grant)) for grant in spec.granted]

    @property
    def shadow_count(self) -> int:
        default = _SHADOWS_ON_GPU if self.runtime.accelerated else _SHADOWS_ON_CPU
        return self.subject.profile.shadows.count or default

    def about_shadows(self) -> Iterator[str]:
        subject, truth = self.subject, self.subject.truth
        yield from caveats.about_shadows(subject.run.manifest)
        pool, members = len(truth.rows("fit", member=False)), int(truth.member.sum())
        if (size := shadow_size(members, pool)) < members:
            remedy = (
                "more non-members avoid"
                if subject.profile.records.members
                else "a lower split.members avoids"
            )
            yield (
                f"The attacker has only {pool:,} records, so each shadow trains on {size:,} "
                f"where the target had {members:,}. That weakens the attack; {remedy} it."
            )

    def _shadows(self, pool: Records) -> ShadowTrainer:
        subject, profile, run = self.subject, self.subject.profile, self.subject.run
        members, epochs = int(subject.truth.member.sum()), profile.training.local_epochs
        if run.manifest.recording:
            epochs *= max(run.last_round, _GUESSED_ROUNDS)
        elif profile.federation.protocol == "sgd":
            batches = run.last_round * len(run.markers[-1].participants)
            epochs = math.ceil(batches * profile.training.batch_size / members)
        else:
            epochs *= run.last_round
        return ShadowTrainer(
            architecture=subject.architecture,
            recipe=Recipe(profile.training, epochs, members, subject.final.loss),
            pool=pool,
            count=self.shadow_count,
            seed=profile.attack.seed,
            runtime=self.runtime,
            cache=run.cache,
            listener=self.listener,
        )
