"""A run under attack. It holds the truth, and lets each plugin have only what its spec declares."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, get_args

import numpy as np

from cia_cli.base.arrays import Floats, Ints
from cia_cli.base.errors import NotApplicableError, unknown_name
from cia_cli.base.hashing import digest
from cia_cli.base.progress import Listener, Note
from cia_cli.base.runtime import Runtime
from cia_cli.core.truth import Role
from cia_cli.data.caveats import about_data
from cia_cli.evaluation import caveats
from cia_cli.evaluation.opening import Subject, subject_of
from cia_cli.evaluation.seat import Listening, Seat
from cia_cli.evaluation.side_data import Grants
from cia_cli.evaluation.streaming import Heard, Report, hear
from cia_cli.federation.caveats import about_model, about_training
from cia_cli.models.layout import Layout
from cia_cli.runs.catalogue import find_run
from cia_cli.runs.manifest import read_manifest
from cia_cli.runs.reader import Run
from cia_cli.schema.documents.attacks import PluginUse
from cia_cli.schema.profile import Profile, is_training_key, load_profile, movable_keys, options_for
from cia_cli.schema.specs import EmbeddingAttack, MembershipAttack, SourceAttack, Spec, ViewName
from cia_cli.signals.cached import Signals
from cia_cli.threat.context import AttackContext
from cia_cli.threat.runner import blamed_on, checked
from cia_cli.threat.views import View, as_weights, participants_view, view_of

_RECORDED = {"model": "only the final model", "aggregate": "no client's own update"}


@dataclass(frozen=True, kw_only=True)
class Target(Subject):
    runtime: Runtime
    listener: Listener
    seat: Seat
    """That of the client that attacks in the participant's view."""
    _heard: dict[tuple[str, str], Heard] = field(default_factory=dict)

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
        moved = {} if data is None else {"data.source": str(data)}
        subject = subject_of(run, {**(settings or {}), **moved}, profile)
        if subject.profile.records.members:
            for note in subject.dataset.notes:
                listener(Note(note))
        seat = Seat(
            _participant(subject),
            subject.profile,
            subject.dataset,
            subject.truth,
            subject.architecture,
            [marker.number for marker in run.markers],
            subject.plan,
        )
        runtime = Runtime.create(subject.profile.runtime)
        return cls(**vars(subject), runtime=runtime, listener=listener, seat=seat)

    @classmethod
    def after_training(
        cls, run: str, profile: str | Path | None, settings: Mapping[str, Any], listener: Listener
    ) -> "Target":
        """With the attacks' options as given now. A resumed run stores those that it began with."""
        simulation = read_manifest(Path(run)).simulation
        assert simulation is not None
        movable = movable_keys(simulation.profile)
        later = {k: v for k, v in settings.items() if k in movable or not is_training_key(k)}
        return cls.open(
            run, None, later, listener, load_profile(profile, settings) if profile else None
        )

    @property
    def participant(self) -> str:
        return self.seat.client

    def obstacle(self, view: ViewName) -> str | None:
        """Why nobody has that view of this run, if so."""
        views, manifest = get_args(ViewName), self.run.manifest
        for defence in manifest.defences:
            if views.index(view) > views.index(defence.view):
                return f"the defence {defence.name} withholds the {view}'s view"
        widest = manifest.recording.view if manifest.recording else "server"
        if widest == "server" and not any(round.updates for round in self.rounds):
            widest = "aggregate"
        if widest != "server" and view not in ("model", widest):
            return f"the run holds {_RECORDED[widest]}"
        if view == "participant":
            if not self.truth.owners_known:
                return "which client holds each member is not known (--client-column or --site)"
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

    def hear(self, spec: Listening, report: Report | None = None) -> Heard:
        if (key := (spec.kind, spec.name)) not in self._heard:
            self._require(spec.view)
            self._heard[key] = hear(self.seat, spec, self.run, self.rounds, self.listener, report)
        return self._heard[key]

    def scores(
        self, spec: MembershipAttack | SourceAttack, rows: Ints, last_round: int | None = None
    ) -> Floats:
        """The plugin's scores for those records, had it seen the run up to `last_round`."""
        if isinstance(spec, EmbeddingAttack):
            return self._spread(self.seat.candidates, self.hear(spec).scores(last_round))[rows]
        if isinstance(spec, SourceAttack) and not self.truth.owners_known:
            raise NotApplicableError(
                "Which client holds each member is not known.", "Give --client-column or --site."
            )
        options, last_round = options_for(spec, self.profile), last_round or self.run.last_round
        seed, cache = self.profile.attack.seed, self.run.cache
        candidates, granted = self.dataset.records[rows], self._grants.to(spec)
        signals = Signals(self.architecture, self.runtime, cache)
        # A digest, since the checksums and the counts are not the attack's to see.
        scope = digest(
            (spec.kind, spec.name, spec.version, spec.view, options, seed, signals.identity),
            [marker for marker in self.run.markers if marker.number <= last_round],
            candidates.fingerprint,
            [data.fingerprint for data in (granted.own_records, granted.known_members) if data],
            granted.shadows and (granted.shadows.count, self.profile.training),
            spec.view == "participant" and self.participant,
        )
        view = self._view(spec.view, last_round)
        context = AttackContext(view, signals, granted, seed, cache, scope, self.listener)
        with blamed_on(spec):
            scores = spec.load()(context, candidates, options)
        if isinstance(spec, SourceAttack):
            return checked(spec, scores, (len(rows), len(view.clients)))
        return checked(spec, scores, (len(rows),))

    def scores_by_row(
        self, spec: MembershipAttack | SourceAttack, *roles: Role, last_round: int | None = None
    ) -> Floats:
        """The scores of those roles' records, indexed by the data set's rows. The rest are NaN."""
        rows = self.rows(*roles)
        return self._spread(rows, self.scores(spec, rows, last_round))

    def describe(self, spec: Spec) -> PluginUse:
        return PluginUse(
            kind=spec.kind,
            name=spec.name,
            version=spec.version,
            view=spec.view,
            options=options_for(spec, self.profile).model_dump(mode="json"),
            side_data=self._grants.listed(spec),
            shadow_models=self._grants.shadow_count if "training_recipe" in spec.granted else None,
        )

    def warnings(self, specs: Sequence[Spec]) -> Iterator[str]:
        yield from self.cautions
        yield from about_data(self.dataset, self.truth)
        yield from about_training(self.profile, self.architecture)
        yield from about_model(self.dataset, self.truth, self.final)
        streamed = [spec for spec in specs if isinstance(spec, Listening) and self.plan]
        if any(spec.view != "model" and spec not in streamed for spec in specs):
            yield from caveats.about_rounds(self.run.markers)
            yield from caveats.about_statistics(self.architecture)
        if any(spec.view == "server" for spec in specs):
            yield from caveats.about_updates(self.run.markers)
        if any("training_recipe" in spec.granted for spec in specs):
            yield from self._grants.about_shadows()
        if not all(heard.is_exact for heard in self._heard.values()):
            yield (
                "Played again here, the training ended with other weights than the run's, as "
                "rounding differs between machines. The figures are those of a like training."
            )

    @property
    def _own_place(self) -> int:
        return self.truth.clients.index(self.participant)

    @property
    def _grants(self) -> Grants:
        return Grants(self, self.runtime, self.listener)

    def _spread(self, rows: Ints, scores: Floats) -> Floats:
        spread = np.full((len(self.truth.role), *scores.shape[1:]), np.nan)
        spread[rows] = scores
        return spread

    def _require(self, view: ViewName) -> None:
        if obstacle := self.obstacle(view):
            raise NotApplicableError(
                f"Not tested: {obstacle}.",
                "Choose an attack with another view. `cia plugins` lists them.",
            )

    def _view(self, name: ViewName, last_round: int) -> View:
        self._require(name)
        rate = self.profile.training.learning_rate if self.plan else None
        seen = [round for round in self.rounds if round.number <= last_round]
        rounds = as_weights(seen, Layout.of(self.architecture), rate)
        if name != "participant":
            return view_of(rounds, name)
        own = self.dataset.select(np.flatnonzero(self.truth.owner == self._own_place))
        return participants_view(rounds, self.participant, own)


def _participant(subject: Subject) -> str:
    """The first client. Of the user's own records, it had better hold none."""
    truth, wanted = subject.truth, subject.profile.attack.participant
    if wanted is not None and wanted not in truth.clients:
        raise unknown_name("client", wanted, truth.clients)
    if subject.profile.data.property:
        return wanted or min(truth.clients)
    holders = set(truth.owner.tolist())
    idle = (client for place, client in enumerate(truth.clients) if place not in holders)
    return wanted or next(idle, truth.clients[0] if truth.clients else "")
