"""The course of a search: checks, the undefended training, the trials and the confirmation."""

import math
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import count, islice
from pathlib import Path
from typing import Any

from cia_cli.base import files
from cia_cli.base.errors import InputError
from cia_cli.base.hashing import digest
from cia_cli.base.parallel import team
from cia_cli.base.progress import Listener, Note, Partial, Step, silent
from cia_cli.base.references import trusting
from cia_cli.base.settings import dotted, overridden
from cia_cli.reports.protection import own_stack, quality_against_leakage, remarks
from cia_cli.runs.manifest import write_json
from cia_cli.schema.documents.protect import ProtectDocument, SearchTrial
from cia_cli.schema.profile import load_profile
from cia_cli.sources.case import TrainingCase
from cia_cli.sources.opening import open_case
from cia_cli.verdict.premises import checked_facts
from cia_cli.workflows.cells import own_folder, side_by_side
from cia_cli.workflows.protect import choice
from cia_cli.workflows.protect.aims import Aims, limits_on_leak
from cia_cli.workflows.protect.confirm import PROFILE, Confirmer
from cia_cli.workflows.protect.original import Original, is_searched
from cia_cli.workflows.protect.records import require_enough, require_sound
from cia_cli.workflows.protect.space import Family, Point, families, usable
from cia_cli.workflows.protect.steering import Proposal, Steering
from cia_cli.workflows.protect.trial import PlannedTrial, tried

_INDEX, _JOURNAL, _WORK = "protect.json", "trials", "unfinished"
_PLOT, _LINES = "protect.png", "own_stack.py"
_MOST_TRIALS = 1000


def protect(
    run: str | Path | None = None,
    *,
    limits: Mapping[str, float],
    trials: int = 12,
    metric: str | None = None,
    ranges: Mapping[str, tuple[float, float]] | None = None,
    vouch: str | Sequence[str] = (),
    settings: Mapping[str, Any] | None = None,
    out: str | Path | None = None,
    trust: bool = False,
    progress: Listener = silent,
) -> ProtectDocument:
    """Searches for the best training within the limits. Called again, it goes on where it stopped.

    Args:
        run: A simulated run, a recording or an audited fine-tune. None is the newest run.
        limits: By figure, as `audit` takes them in `fail_above`. One on a metric, such as
            log_loss or accuracy, is the worst value that is allowed.
        trials: How many trainings the search makes, besides the undefended one and confirmations.
        metric: The measure of quality to make as good as can be. None is the task's main one.
        ranges: By dotted key, the lowest and the highest value to try. Equal ends fix a setting.
        vouch: Facts that only you know, for the premises of the confirmation.
        settings: What `audit` takes with that run: where its data has moved to, or for a
            recording its model, its records and how it was trained. Also a defence's options that
            are not searched, such as defence.dp-sgd.delta.
        out: The search's folder. None is one under searches/ in the runs folder.
        trust: Whether to import the code that the run names.
        progress: Called with each event of the work. The events are internal.

    Example:
        protect("runs/first", limits={"server.tpr": 0.1}).chosen.settings
    """
    on_leak = limits_on_leak(limits)
    if not 1 <= trials <= _MOST_TRIALS:
        cause = f"A search has 1 to {_MOST_TRIALS:,} trials, and {trials:,} are asked for."
        raise InputError(cause, "Leave out --trials for 12.")
    vouched, ranges = checked_facts(vouch), ranges or {}
    with trusting(trust):
        given = dotted(overridden({}, settings or {}))
        options = {key: given.pop(key) for key in list(given) if is_searched(key)}
        case = open_case(run, None, given, progress)
        original = Original.of(case, on_leak, options)
        aims = Aims.of(limits, metric, simulated := TrainingCase.of_plan(original.plan))
        require_enough(simulated)
        require_sound(case, on_leak, vouched)
        if aims.epsilon:
            original.require_private_start(vouched)
        able, refusals = usable(families(original.plan, aims, ranges, original.options), aims)
        request = digest(original.identity, limits, aims.metric.name, ranges)
        usual = files.runs_root() / "searches" / f"{case.run.folder.resolve().name}-{request[:6]}"
        folder = usual if out is None else files.user_path(out)
        document = ProtectDocument(
            run=str(case.run.folder),
            folder=str(folder),
            limits=dict(limits),
            metric=aims.metric.name,
            request=request,
            trials_planned=trials,
        )
        with own_folder(folder / _INDEX, document):
            plan = original.plan_in(folder)
            confirmer = Confirmer(plan, aims, vouched, folder, progress)
            search = _Search(confirmer, [replace(each, original=plan) for each in able])
            search.take_up(document)
            search.make_trials()
            search.confirm()
            return search.finished([*refusals, *original.doubts(search.document.undefended)])


class _Search:
    def __init__(self, confirmer: Confirmer, families: Sequence[Family]) -> None:
        self.confirmer, self.families = confirmer, families
        self.original, self.aims = confirmer.original, confirmer.aims
        self.folder, self.progress = confirmer.folder, confirmer.progress

    def take_up(self, request: ProtectDocument) -> None:
        """With the trials and the confirmations that earlier commands finished."""
        remedy = "Delete that file, and it is made again."
        read = partial(files.read_versioned, key="version", newest=request.version, remedy=remedy)
        stored = read(self.folder / _INDEX, model=ProtectDocument)
        if stored.request != request.request:
            raise InputError(
                f"{self.folder} holds a search of another run, or with other limits or settings.",
                "Choose another folder with --out.",
            )
        (self.folder / _JOURNAL).mkdir(exist_ok=True)
        earlier = list(self.confirmer.still_valid(stored.confirmations))
        self.document = request.model_copy(update={"confirmations": earlier})
        for path in (self.folder / _JOURNAL).glob("[0-9]*.json"):
            self._add(read(path, model=SearchTrial))
        if done := len(self.document.trials):
            self.progress(Note(f"Going on with {self.folder}, which has {done:,} trial(s)."))

    def make_trials(self) -> None:
        if self.document.tries_left <= 0:
            return
        if self.document.undefended is None:
            self._make([self._planned(0, None, {}, {}, -math.inf)])
        while (left := self.document.trials_planned - len(self.document.trials)) > 0:
            undefended, trials = self.document.undefended, self.document.trials
            assert undefended is not None
            self.progress(Step("Trials", len(trials), len(trials) + left))
            steering = Steering(self.families, self.aims, undefended, trials, len(trials) + left)
            wave = islice(steering.proposals(team.size()), min(team.size(), left))
            self._make(list(self._settled(wave)))
        self.progress(Step("Trials", 1, 1))
        shutil.rmtree(self.folder / _WORK, ignore_errors=True)

    def confirm(self) -> None:
        confirmer, earlier = self.confirmer, self.document.confirmations
        for made in confirmer.confirmations(self._table, earlier):
            every = self.document.confirmations + [made] * (made not in earlier)
            self._update(confirmations=every, chosen=made if made.passed else None)
            write_json(self.folder / _INDEX, self.document)
        # More trials must not lose a choice that was confirmed before.
        passed = (each for each in self.document.confirmations[::-1] if each.passed)
        if chosen := self.document.chosen or next(passed, None):
            files.write_atomically(self.folder / PROFILE, confirmer.profile_text(chosen.settings))
            self._update(chosen=chosen, profile=str(self.folder / PROFILE), report=chosen.report)
            (self.folder / _LINES).unlink(missing_ok=True)
            if chosen.handovers:
                files.write_atomically(self.folder / _LINES, own_stack(chosen).encode())
                self._update(own_stack=str(self.folder / _LINES))
        elif self.document.confirmations:
            self._update(nearest=self.document.confirmations[-1])
        elif closest := choice.nearest(self._table):
            self._update(nearest=closest.first)

    def finished(self, doubts: list[str]) -> ProtectDocument:
        self._update(plot=str(self.folder / _PLOT), warnings=[*doubts, *remarks(self.document)])
        files.write_atomically(self.folder / _PLOT, quality_against_leakage(self.document))
        write_json(self.folder / _INDEX, self.document)
        return self.document

    @property
    def _table(self) -> list[choice.Standing]:
        return choice.standings(self.document.every_trial, self.aims)

    def _settled(self, wave: Iterable[Proposal]) -> Iterator[PlannedTrial]:
        taken = {each.number for each in self.document.trials}
        for proposal, number in zip(wave, (n for n in count(1) if n not in taken), strict=False):
            family, least = proposal.family, choice.least_merit(self._table, self.aims)
            least = -math.inf if proposal.is_repeat else least
            yield self._planned(number, family.name, *family.settled(proposal.point), least)

    def _planned(
        self, number: int, defence: str | None, point: Point, settings: dict[str, Any], least: float
    ) -> PlannedTrial:
        # A trial's noise follows its seed, since nothing of it is released.
        own = {"repeat": number + 1, "seeded_noise": True}
        profile = load_profile(self.original.profile, settings | own)
        return PlannedTrial(settings, profile, number, defence, point, least)

    def _make(self, wave: Sequence[PlannedTrial]) -> None:
        cells = [(each, each.folder_in(self.folder / _WORK)) for each in wave]
        work = partial(tried, self.aims, self.folder / _JOURNAL)
        for trial in side_by_side(work, cells, self.folder / _INDEX, self.progress):
            self._add(trial)
            self.progress(Partial(self.document))

    def _add(self, trial: SearchTrial) -> None:
        if trial.number:
            self._update(trials=sorted([*self.document.trials, trial], key=lambda t: t.number))
        else:
            self._update(undefended=trial)

    def _update(self, **changed: object) -> None:
        self.document = self.document.model_copy(update=changed)
