"""Reconstruction: which of the records behind one update can be read back out of it?"""

from dataclasses import dataclass, replace
from pkgutil import resolve_name

import numpy as np
import torch

from cia_cli.base.arrays import Ints
from cia_cli.base.errors import NotApplicableError
from cia_cli.base.references import is_on_hub
from cia_cli.core.stream import Round
from cia_cli.data.encoders.features import Category, Features
from cia_cli.federation.staged import tampered_round
from cia_cli.kinds.base import BUILT_IN, Kind, common_fields
from cia_cli.kinds.recovery.chosen_update import ChosenUpdate
from cia_cli.kinds.recovery.pairing import COLUMNS_RIGHT, Likeness
from cia_cli.models.imprint import Imprint
from cia_cli.models.layout import Layout
from cia_cli.schema.documents.recovery import ReconstructionDocument, ReconstructionFigures
from cia_cli.schema.specs import ReconstructionAttack
from cia_cli.sources.case import TrainingCase
from cia_cli.sources.caveats import warnings_of
from cia_cli.sources.run_case import RunCase
from cia_cli.stats.intervals import mean, outranks, proportion
from cia_cli.threat.context import ReconstructionContext
from cia_cli.threat.runner import checked, faulty, run_plugin
from cia_cli.threat.views import as_weights

_FEWEST_OUTSIDERS = 100


@dataclass(frozen=True, eq=False)
class Reconstructed:
    update: ChosenUpdate
    guesses: torch.Tensor


class Reconstruction(Kind[ReconstructionAttack]):
    spec = ReconstructionAttack
    audited = False

    def require(self, case: TrainingCase, spec: ReconstructionAttack) -> None:
        records = case.dataset.records
        if records.fields or not records[:1].inputs.is_floating_point():
            raise NotApplicableError(
                "Reconstruction is for a model of one picture or one row of numbers.",
                "For text, see `cia attack embedding` and `cia attack secrets`.",
            )
        if is_on_hub(case.architecture.name) and not case.architecture.preprocessed:
            raise NotApplicableError(
                "The model's image processor rounds its input, so no gradient reaches a guess.",
                "Train with --preprocess, which takes the processor's place.",
            )
        if spec.tamper and (case.plan is None or case.profile.records.members):
            raise NotApplicableError(
                "A malicious server can be played only in a run that cia simulated.",
                "Train one like yours with `cia fl train`.",
            )
        if spec.view not in ("server", "aggregate"):
            raise NotApplicableError(
                f"'{spec.name}' has the view {spec.view}.", "Declare server or aggregate."
            )

    def call(
        self,
        case: RunCase,
        spec: ReconstructionAttack,
        client: str | None = None,
        number: int | None = None,
    ) -> Reconstructed:
        """By default on the first stored round, in which gradients are largest."""
        case.seen_by(spec)
        update = ChosenUpdate.of(case, spec, client, number)
        round = update.round
        context = ReconstructionContext(
            task=case.task,
            start=round.start(),
            change={},
            count=update.count,
            steps=update.steps,
            reach=update.reach,
            categories=likeness_of(case).categories,
            _architecture=case.architecture,
            _runtime=case.runtime,
            _attack_seed=case.profile.attack.seed,
            _grants=replace(case.grants(spec), shadows=None),
        )
        if spec.tamper:
            round, context = _tampered(case, spec, round, context)
        start, layout = context.start, Layout.of(context._architecture)
        end = round.result()
        if spec.view == "server":
            (seen,) = as_weights([round], layout, case.recipe if case.plan else None)
            end = next(each for each in seen.updates if each.client == update.client).load()
        change = {name: start[name] - end[name] for name in layout.trained}
        with case.runtime.seeded(context.seed("reconstruction")):
            answer = case.call(spec, replace(context, change=change))
        shape = (len(answer) if hasattr(answer, "__len__") else 0, *case.architecture.input_shape)
        guesses = torch.tensor(checked(spec, answer, shape)).float().nan_to_num()
        return Reconstructed(update, guesses)

    def judge(
        self, case: RunCase, spec: ReconstructionAttack, answer: Reconstructed
    ) -> list[ReconstructionDocument]:
        likeness, records, rows = likeness_of(case), case.dataset.records, answer.update.rows
        pictures = likeness.measure == "psnr"
        least, most = (spec.least_psnr, np.inf) if pictures else (COLUMNS_RIGHT, 1)
        ours = likeness.paired(records[rows], answer.guesses)[0]
        sets = _outsiders(case, rows)
        theirs = np.concatenate([likeness.paired(records[s], answer.guesses)[0] for s in sets])
        figures = ReconstructionFigures(
            method=spec.name,
            round=answer.update.round.number,
            client=answer.update.client,
            records=len(ours),
            steps=answer.update.steps,
            guesses=len(answer.guesses),
            measure=likeness.measure,
            threshold=least,
            recovered=proportion(int((ours >= least).sum()), len(ours)),
            baseline=proportion(int((theirs >= least).sum()), len(theirs)),
            similarity=mean(ours, most),
            baseline_similarity=mean(theirs, most),
            leak=outranks(ours, theirs) or outranks(ours >= least, theirs >= least),
        )
        fields = common_fields(case, [spec], np.concatenate([rows, *sets]), calibration=0)
        fields["warnings"] = [*warnings_of(case, []), *answer.update.caveats()]
        fields["malicious"] = bool(spec.tamper)
        return [ReconstructionDocument(**fields, reconstruction=figures)]


RECONSTRUCTION = BUILT_IN["reconstruction"] = Reconstruction()


def likeness_of(case: RunCase) -> Likeness:
    features, categories = case.dataset.encoding.inputs, []
    if isinstance(features, Features):
        parts = zip(features.parts, features.places, strict=True)
        categories = [place for part, place in parts if isinstance(part, Category)]
    return Likeness(case.dataset.records[case.rows("calibrate", "fit")[:2000]], tuple(categories))


def _tampered(
    case: RunCase, spec: ReconstructionAttack, round: Round, context: ReconstructionContext
) -> tuple[Round, ReconstructionContext]:
    assert spec.tamper is not None
    assert case.plan is not None
    tamper = resolve_name(spec.tamper) if isinstance(spec.tamper, str) else spec.tamper
    with case.runtime.seeded(context.seed("tampering")):
        imprint = run_plugin(spec, case.listener, tamper, context, case.options(spec))
    if not isinstance(imprint, Imprint):
        raise faulty(spec, f"{type(imprint).__name__} where an Imprint was due")
    round = tampered_round(case.plan(), round.number, round.start(), imprint, case.listener)
    architecture = case.architecture.model_copy(update={"imprint": len(imprint.bias)})
    return round, replace(context, start=round.start(), _architecture=architecture)


def _outsiders(case: RunCase, rows: Ints) -> list[Ints]:
    """Sets of non-members like those `rows` in number and labels, which guesses resemble anyway."""
    groups, sets = case.dataset.label_groups, list[Ints]()
    left = case.rows("evaluate", "calibrate", "select", member=False)
    while not sets or (len(left) >= len(rows) and len(sets) * len(rows) < _FEWEST_OUTSIDERS):
        alike = np.zeros(len(left), dtype=bool)
        for group, count in zip(*np.unique(groups[rows], return_counts=True), strict=True):
            alike[np.flatnonzero(groups[left] == group)[:count]] = True
        if sets and alike.sum() < len(rows):
            break
        chosen, left = np.split(left[np.argsort(~alike, kind="stable")], [len(rows)])
        sets.append(chosen)
    return sets
