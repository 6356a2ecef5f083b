"""The course of a search: checks, the undefended training, the trials and the confirmation."""

import math
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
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
from cia_cli.federation.plan import Plan
from cia_cli.reports.protection import own_stack, quality_against_leakage, remarks
from cia_cli.runs.manifest import write_json
from cia_cli.schema.documents.protect import ProtectDocument, SearchTrial
from cia_cli.schema.profile import load_profile
from cia_cli.sources.case import TrainingCase
from cia_cli.sources.opening import open_case
from cia_cli.sources.published import as_vouched
from cia_cli.verdict.premises import checked_facts
from cia_cli.workflows.cells import own_folder, side_by_side
from cia_cli.workflows.protect import choice
from cia_cli.workflows.protect.aims import Aims, limits_on_leak
from cia_cli.workflows.protect.confirm import PROFILE, Confirmer
from cia_cli.workflows.protect.original import Original
from cia_cli.workflows.protect.records import require_enough, require_sound
from cia_cli.workflows.protect.space import Family, Point, families
from cia_cli.workflows.protect.steering import Proposal, Steering
from cia_cli.workflows.protect.trial import PlannedTrial, kept, tried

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
            recording its model, its records and how it was trained.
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
        case = as_vouched(open_case(run, None, settings, progress), vouched)
        original = Original.of(case, on_leak)
        aims = Aims.of(limits, metric, TrainingCase.of_plan(original.plan))
        require_enough(TrainingCase.of_plan(original.plan))
        require_sound(case, on_leak, vouched)
        request = digest(original.identity, limits, aims.metric.name, ranges)
        usual = files.runs_root() / "searches" / f"{case.run.folder.resolve().name}-{request[:6]}"
        folder = usual if out is None else files.user_path(out)
        if not families(original.plan, aims, ranges):
            raise InputError("No defence that is installed can meet those limits.", "Add one.")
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
            search = _Search(plan, aims, families(plan, aims, ranges), folder, progress)
            search.take_up(document)
            search.make_trials()
            search.confirm(Confirmer(plan, aims, vouched, folder, progress))
            return search.finished(list(original.doubts(search.document.undefended)))


@dataclass
class _Search:
    original: Plan
    aims: Aims
    families: Sequence[Family]
    folder: Path
    progress: Listener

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
        self.document = request.model_copy(update={"confirmations": stored.confirmations})
        for path in (self.folder / _JOURNAL).glob("[0-9]*.json"):
            self._add(read(path, model=SearchTrial))
        if done := len(self.document.trials):
            self.progress(Note(f"Going on with {self.folder}, which has {done:,} trial(s)."))

    def make_trials(self) -> None:
        if self.document.undefended is None:
            self._make([self._planned(0, None, {}, {}, -math.inf)])
        while (left := self.document.trials_planned - len(self.document.trials)) > 0:
            undefended, trials = self.document.undefended, self.document.trials
            assert undefended is not None
            self.progress(Step("Trials", len(trials), len(trials) + left))
            steering = Steering(self.families, self.aims, undefended, trials, len(trials) + left)
            if not (wave := list(islice(steering.proposals(), min(team.size(), left)))):
                break
            self._make(list(self._settled(wave)))
        self.progress(Step("Trials", 1, 1))
        shutil.rmtree(self.folder / _WORK, ignore_errors=True)

    def confirm(self, confirmer: Confirmer) -> None:
        self._update(chosen=None)
        for made in confirmer.confirmations(self._table, earlier := self.document.confirmations):
            every = self.document.confirmations + [made] * (made not in earlier)
            self._update(confirmations=every, chosen=made if made.passed else None)
            write_json(self.folder / _INDEX, self.document)
        # More trials must not lose a choice that was confirmed before.
        passed = (each for each in self.document.confirmations[::-1] if each.passed)
        if chosen := self.document.chosen or next(passed, None):
            files.write_atomically(self.folder / PROFILE, confirmer.profile_text(chosen.settings))
            self._update(chosen=chosen, profile=str(self.folder / PROFILE), report=chosen.report)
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
        trials = [*filter(None, [self.document.undefended]), *self.document.trials]
        return choice.standings(trials, self.aims)

    def _settled(self, wave: Sequence[Proposal]) -> Iterator[PlannedTrial]:
        taken = {each.number for each in self.document.trials}
        for proposal, number in zip(wave, (n for n in count(1) if n not in taken), strict=False):
            name, least = proposal.family.name, choice.least_merit(self._table, self.aims)
            try:
                point, settings = proposal.family.settled(proposal.point)
            except InputError as error:
                refused = {"state": "failed", "reason": f"{error.cause} {error.remedy}"}
                trial = SearchTrial(number=number, defence=name, settings={}, **refused)
                self._add(kept(self.folder / _JOURNAL, trial))
                continue
            least = -math.inf if proposal.is_repeat else least
            yield self._planned(number, name, point, settings, least)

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
        for trial in side_by_side(work, cells, self.folder / _INDEX, self.progress) if wave else ():
            self._add(trial)
            self.progress(Partial(self.document))

    def _add(self, trial: SearchTrial) -> None:
        if trial.number:
            self._update(trials=sorted([*self.document.trials, trial], key=lambda t: t.number))
        else:
            self._update(undefended=trial)

    def _update(self, **changed: object) -> None:
        self.document = self.document.model_copy(update=changed)
