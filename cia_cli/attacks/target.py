"""A run under attack. It holds the truth, and lets each plugin have only what its spec declares."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

import numpy as np

from cia_cli.arrays import Floats, Ints
from cia_cli.attacks.context import AttackContext, Granted
from cia_cli.data.dataset import Dataset
from cia_cli.data.records import Records
from cia_cli.data.truth import Role, Truth
from cia_cli.documents.attacks import PluginUse, SideData
from cia_cli.errors import CiaError, InputError, NotApplicableError, unknown_name
from cia_cli.evaluation import caveats
from cia_cli.hashing import digest
from cia_cli.hookspecs import MembershipAttack, SourceAttack, Spec, ViewName
from cia_cli.profile import Profile, amended, is_training_key, options_for
from cia_cli.progress import Listener
from cia_cli.runs.catalogue import find_run
from cia_cli.runs.reader import Run, training_data
from cia_cli.runs.views import View, participants_view, view_of
from cia_cli.runtime import Runtime
from cia_cli.signals.cached import Signals
from cia_cli.training.shadows import Recipe, ShadowTrainer, shadow_size

_SHADOWS_ON_GPU = 100
_SHADOWS_ON_CPU = 8


@dataclass(frozen=True)
class Target:
    run: Run
    profile: Profile
    dataset: Dataset
    truth: Truth
    runtime: Runtime
    listener: Listener

    @classmethod
    def open(
        cls,
        name: str | Path | None,
        data: str | Path | None,
        settings: Mapping[str, Any] | None,
        listener: Listener,
        profile: Profile | None = None,
    ) -> "Target":
        """A `profile` replaces the run's own. It must describe the same training."""
        run = Run.open(find_run(name, listener))
        profile = amended(profile or run.manifest.simulation.profile, settings or {})
        for key in settings or ():
            if is_training_key(key):
                raise InputError(
                    f"'{key}' was fixed when the run was trained.",
                    "Give it to `cia fl train` for a new run. The attacker's seed is attack.seed.",
                )
        dataset = training_data(run.folder, run.manifest, None if data is None else str(data))
        truth, participant = run.truth(), profile.attack.participant
        if participant is not None and participant not in truth.clients:
            raise unknown_name("client", participant, truth.clients)
        return cls(run, profile, dataset, truth, Runtime.create(profile.runtime), listener)

    @property
    def participant(self) -> str:
        """The client that attacks in the participant's view."""
        return self.profile.attack.participant or self.truth.clients[0]

    def obstacle(self, view: ViewName) -> str | None:
        """Why nobody has that view of this run, if so."""
        views = get_args(ViewName)
        for defence in self.run.manifest.defences:
            if views.index(view) > views.index(defence.view):
                return f"the defence {defence.name} withholds the {view}'s view"
        if view == "participant":
            others = self.truth.owner[self.truth.rows("evaluate", member=True)] != self._own_place
            if not others.any():
                return f"client {self.participant} holds all the evaluated members itself"
        return None

    def facing(self, *views: ViewName) -> "Target":
        """The target as attacks with those views are scored on it."""
        for view in views:
            self._require(view)
        if "participant" not in views:
            return self
        scored = np.isin(self.truth.role, ("evaluate", "select"))
        role = np.where(scored & (self.truth.owner == self._own_place), "unused", self.truth.role)
        return replace(self, truth=replace(self.truth, role=role))

    def rows(self, *roles: Role, member: bool | None = None) -> Ints:
        """The records of those roles in content order, in which members do not stand out."""
        return self.dataset.in_content_order(self.truth.rows(*roles, member=member))

    def scores(
        self, spec: MembershipAttack | SourceAttack, rows: Ints, last_round: int | None = None
    ) -> Floats:
        """The plugin's scores for those records, had it seen the run up to `last_round`."""
        options = options_for(spec, self.profile)
        seed, cache = self.profile.attack.seed, self.run.cache
        candidates, granted = self.dataset.records[rows], self._granted(spec)
        # A digest, since the checksums and the counts are not the attack's to see.
        scope = digest(
            (spec.kind, spec.name, spec.version, spec.view, options, seed, self.runtime.precision),
            self.run.markers[:last_round],
            candidates.fingerprint,
            [data.fingerprint for data in (granted.own_records, granted.known_members) if data],
            granted.shadows and granted.shadows.count,
            spec.view == "participant" and self.participant,
        )
        context = AttackContext(
            self._view(spec.view, last_round),
            Signals(self.run.manifest.architecture, self.runtime, cache),
            granted,
            seed,
            cache,
            scope,
            self.listener,
        )
        scores = spec.load()(context, candidates, options)
        if isinstance(spec, SourceAttack):
            return checked(spec, scores, (len(rows), len(context.view.clients)))
        return checked(spec, scores, (len(rows),))

    def scores_by_row(
        self, spec: MembershipAttack | SourceAttack, *roles: Role, last_round: int | None = None
    ) -> Floats:
        """The scores of those roles' records, indexed by the data set's rows. The rest are NaN."""
        rows = self.rows(*roles)
        scores = self.scores(spec, rows, last_round)
        spread = np.full((len(self.truth.role), *scores.shape[1:]), np.nan)
        spread[rows] = scores
        return spread

    def describe(self, spec: Spec) -> PluginUse:
        grants = spec.granted
        sizes = {
            "own_records": len(self.truth.rows("fit", member=False)),
            "known_members": len(self.truth.rows("fit", member=True)),
        }
        return PluginUse(
            kind=spec.kind,
            name=spec.name,
            version=spec.version,
            view=spec.view,
            options=options_for(spec, self.profile).model_dump(mode="json"),
            side_data=[SideData(name=grant, records=sizes.get(grant)) for grant in grants],
            shadow_models=self._shadow_count if "training_recipe" in grants else None,
        )

    def warnings(self, specs: Sequence[Spec]) -> Iterator[str]:
        yield from caveats.about_data(self.dataset, self.truth)
        yield from caveats.about_model(self.dataset, self.truth, self.run.markers[-1].metrics)
        if any(spec.view == "server" for spec in specs):
            yield from caveats.about_updates(self.run.markers)
        if any(self.describe(spec).shadow_models for spec in specs):
            yield from caveats.about_shadows(self.run.manifest.defences)
            pool, members = len(self.truth.rows("fit", member=False)), int(self.truth.member.sum())
            if (size := shadow_size(members, pool)) < members:
                yield (
                    f"The attacker has only {pool:,} records, so each shadow trains on {size:,} "
                    f"where the target had {members:,}. That weakens the attack; a lower "
                    "split.members avoids it."
                )

    @property
    def _own_place(self) -> int:
        return self.truth.clients.index(self.participant)

    def _require(self, view: ViewName) -> None:
        if obstacle := self.obstacle(view):
            raise NotApplicableError(
                f"Not tested: {obstacle}.",
                "Choose an attack with another view. `cia plugins` lists them.",
            )

    def _view(self, name: ViewName, last_round: int | None) -> View:
        self._require(name)
        rounds = self.run.rounds()[:last_round]
        if name != "participant":
            return view_of(rounds, name)
        own = self.dataset.select(np.flatnonzero(self.truth.owner == self._own_place))
        return participants_view(rounds, self.participant, own)

    @property
    def _shadow_count(self) -> int:
        default = _SHADOWS_ON_GPU if self.runtime.accelerated else _SHADOWS_ON_CPU
        return self.profile.shadows.count or default

    def _granted(self, spec: MembershipAttack | SourceAttack) -> Granted:
        own, known = (
            self.dataset.records[self.rows("fit", member=member)] if grant in spec.grants else None
            for grant, member in (("own_records", False), ("known_members", True))
        )
        if known is not None and not len(known):
            raise NotApplicableError(
                f"The attack '{spec.name}' needs known members, and the run has none to spare.",
                "Train a run in which the clients hold more records.",
            )
        shadows = self._shadows(own) if own and "training_recipe" in spec.grants else None
        return Granted(own, known, shadows)

    def _shadows(self, pool: Records) -> ShadowTrainer:
        recipe = Recipe(
            options=self.profile.training,
            epochs=self.profile.training.local_epochs * len(self.run.markers),
            size=int(self.truth.member.sum()),
            loss=self.run.markers[-1].metrics.loss,
        )
        return ShadowTrainer(
            architecture=self.run.manifest.architecture,
            recipe=recipe,
            pool=pool,
            count=self._shadow_count,
            seed=self.profile.attack.seed,
            runtime=self.runtime,
            cache=self.run.cache,
            listener=self.listener,
        )


def checked(spec: Spec, returned: object, shape: tuple[int, ...]) -> Floats:
    """What a plugin returned, if it can be evaluated. NaN would pass for "not flagged"."""
    values = np.asarray(returned, dtype=np.float64)
    if values.shape != shape:
        raise faulty(spec, f"shape {values.shape} where {shape} was due")
    if np.isnan(values).any():
        raise faulty(spec, "NaN")
    return values


def faulty(spec: Spec, returned: str) -> CiaError:
    return CiaError(
        f"The {spec.kind} attack '{spec.name}' returned {returned}.",
        "No figure can be given. Report it to the plugin's authors.",
    )
