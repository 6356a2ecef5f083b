"""`cia attack mia`, `sia`, `chain` and `custom`: one attack on a stored run."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np

from cia_cli.base.arrays import Flags, Floats, Ints
from cia_cli.base.errors import InputError
from cia_cli.base.files import as_csv, replaceable_file, write_atomically
from cia_cli.base.progress import Listener, Partial, silent, track
from cia_cli.base.references import trusting
from cia_cli.core.truth import NOBODY
from cia_cli.kinds.base import common_fields, kinds, scores_of
from cia_cli.kinds.chain import Chain
from cia_cli.kinds.membership import ORACLE, MembershipStage, membership_document
from cia_cli.kinds.source import judge_sources, source_accuracy
from cia_cli.schema.documents.attacks import (
    ChainDocument,
    ChainUnderWay,
    CustomDocument,
    MembershipDocument,
    RoundAccuracy,
    SourceDocument,
)
from cia_cli.schema.registry import installed
from cia_cli.schema.specs import ChainAttack, SourceAttack, Spec
from cia_cli.sources.opening import open_case
from cia_cli.sources.run_case import RunCase
from cia_cli.threat.views import fully_stored_rounds
from cia_cli.verdict.commands import Commands, repeated
from cia_cli.workflows.follow_up import reopening, strongest

_SCORE_COLUMNS = ("record", "member", "owner", "score", "flagged", "guess", "label", "part", "row")
DocumentT = TypeVar("DocumentT", MembershipDocument, SourceDocument, ChainDocument)


def attack_mia(
    method: str,
    *,
    run: str | Path | None = None,
    fpr: float | Sequence[float] = (),
    prior: float | None = None,
    scores: str | Path | None = None,
    data: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    trust: bool = False,
    progress: Listener = silent,
) -> MembershipDocument:
    """Membership inference: was a record used in training?

    Args:
        method: A membership attack from `cia plugins`, or oracle.
        run: A run's folder, or its name under the runs folder. None is the newest complete run.
        fpr: One false-positive rate or several. None given: the attack's own decision, or 0.1.
        prior: The share of members among candidates, for which precision is restated.
        scores: A CSV file to write, with a row for each evaluated record.
        data: Where the run's data is, if it has moved.
        settings: Overrides by dotted key, as --set gives them.
        trust: Whether to import the code that the run names.
        progress: Called with each event of the work. The events are internal.

    Example:
        attack_mia("loss", run="runs/first", fpr=0.01).mia.tpr
    """
    stage = MembershipStage.named(method, fpr, prior)
    score_file = score_path(scores)
    with trusting(trust):
        case = (whole := open_case(run, data, settings, progress)).seen_by(*stage.specs)
        verdicts = stage.verdicts(case)
        if score_file:
            rows = case.rows("evaluate")
            write_scores(score_file, case, rows, verdicts[0].scores, verdicts[0].flagged)
        document = membership_document(case, stage.specs, verdicts, prior)
        used = {"--method": stage.spec}
        return _with_stronger(document, whole, used, data, settings, *_rates(stage))


def attack_sia(
    method: str = "loss",
    *,
    run: str | Path | None = None,
    round: int | None = None,
    curve: bool = True,
    scores: str | Path | None = None,
    data: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    trust: bool = False,
    progress: Listener = silent,
) -> SourceDocument:
    """Source inference: which client holds a record that is known to be a member?

    Args:
        method: A source attack from `cia plugins`.
        run: A run's folder, or its name under the runs folder. None is the newest complete run.
        round: The last round that the source attack sees. None is all.
        curve: Whether to give the accuracy after each round too.
        scores: A CSV file to write, with a row for each evaluated record.
        data: Where the run's data is, if it has moved.
        settings: Overrides by dotted key, as --set gives them.
        trust: Whether to import the code that the run names.
        progress: Called with each event of the work. The events are internal.

    Example:
        attack_sia("trajectory", run="runs/first").sia.accuracy
    """
    spec = installed().find(SourceAttack, method)
    score_file = score_path(scores)
    with trusting(trust):
        case = open_case(run, data, settings, progress).seen_by(spec)
        rows = case.rows("evaluate", member=True)
        round = _chosen_round(case, round)
        by_client = scores_of(case, spec, rows, round)
        figures = judge_sources(case, spec, by_client, rows, round)
        if score_file:
            best, flagged = by_client.max(axis=1), np.ones(len(rows), dtype=bool)
            write_scores(score_file, case, rows, best, flagged, by_client.argmax(axis=1))
        fields = common_fields(case, [spec], rows)
        numbers = fully_stored_rounds(case.rounds) if curve else []
        for number in track(numbers, "Accuracy by round", len(numbers), progress):
            progress(Partial(SourceDocument(**fields, sia=figures)))
            guess = scores_of(case, spec, rows, number).argmax(axis=1)
            accuracy = source_accuracy(case, guess, rows)
            point = RoundAccuracy(round=number, accuracy=accuracy)
            figures = figures.model_copy(update={"by_round": [*figures.by_round, point]})
        document = SourceDocument(**fields, sia=figures)
        return _with_stronger(document, case, {"--method": spec}, data, settings)


def _chosen_round(case: RunCase, wanted: int | None) -> int:
    """The round asked for, or the last. It is never picked by how well the attack does."""
    stored = fully_stored_rounds(case.rounds)
    if wanted is not None and wanted not in stored:
        unbroken = len(stored) > 1 and stored[-1] - stored[0] + 1 == len(stored)
        listing = f"{stored[0]} to {stored[-1]}" if unbroken else ", ".join(map(str, stored))
        raise InputError(
            f"The run does not hold the clients' models as of round {wanted}.",
            f"Choose from: {listing}. storage.keep_updates decides which are stored.",
        )
    return wanted or case.run.last_round


def attack_chain(
    mia: str,
    sia: str = "loss",
    *,
    method: str = "sequential",
    run: str | Path | None = None,
    fpr: float | Sequence[float] = (),
    prior: float | None = None,
    round: int | None = None,
    scores: str | Path | None = None,
    data: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    trust: bool = False,
    progress: Listener = silent,
) -> ChainDocument:
    """Finds the members, and then names the client of each.

    Args:
        mia: A membership attack, or oracle.
        sia: A source attack.
        method: The chain plugin that joins the two.
        run: A run's folder, or its name under the runs folder. None is the newest complete run.
        fpr: One false-positive rate or several. None given: the attack's own decision, or 0.1.
        prior: The share of members among candidates, for which precision is restated.
        round: The last round that the source attack sees. None is all.
        scores: A CSV file to write, with a row for each evaluated record.
        data: Where the run's data is, if it has moved.
        settings: Overrides by dotted key, as --set gives them.
        trust: Whether to import the code that the run names.
        progress: Called with each event of the work. The events are internal.

    Example:
        attack_chain("trajectory", "trajectory", fpr=0.01).chain.recall
    """
    stage = MembershipStage.named(mia, fpr, prior)
    source, rule = installed().find(SourceAttack, sia), installed().find(ChainAttack, method)
    score_file = score_path(scores)
    with trusting(trust):
        case = (whole := open_case(run, data, settings, progress)).seen_by(*stage.specs, source)
        round = _chosen_round(case, round)
        rows = case.rows("evaluate")

        verdicts = stage.verdicts(case)
        membership = membership_document(case, stage.specs, verdicts, prior)
        progress(Partial(ChainUnderWay(membership=membership, source=source.name)))
        # Every record is scored, since source accuracy also counts the members that were missed.
        by_client = scores_of(case, source, rows, round)
        chain = Chain(case, rule, source, by_client, round)
        if score_file:
            named = chain.attribute(verdicts[0].scores, verdicts[0].flagged)
            guess = np.where(named == NOBODY, by_client.argmax(axis=1), named)
            write_scores(score_file, case, rows, verdicts[0].scores, named != NOBODY, guess)
        document, used = (
            chain.document(stage.specs, verdicts, prior),
            {"--mia": stage.spec, "--sia": source},
        )
        return _with_stronger(document, whole, used, data, settings, *_rates(stage))


def _with_stronger(
    document: DocumentT,
    case: RunCase,
    used: Mapping[str, Spec | None],
    data: str | Path | None,
    settings: Mapping[str, Any] | None,
    *flags: str,
) -> DocumentT:
    """`used` has the attacks by the flags that name them. None is the oracle."""
    best = {flag: spec and strongest(case, spec) for flag, spec in used.items()}
    if all(best[flag] is spec for flag, spec in used.items()):
        return document
    given = {**(settings or {}), **({} if data is None else {"data.source": str(data)})}
    named = (word for flag, spec in best.items() for word in (flag, spec.name if spec else ORACLE))
    commands = Commands(document.run, reopening(case, given))
    return document.model_copy(
        update={"stronger": commands.attack(document.attack, *named, *flags)}
    )


def _rates(stage: MembershipStage) -> Iterator[str]:
    yield from repeated("--fpr", filter(None, stage.rates))
    yield from repeated("--prior", filter(None, [stage.prior]))


def attack_custom(
    method: str,
    *,
    run: str | Path | None = None,
    data: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    trust: bool = False,
    progress: Listener = silent,
) -> CustomDocument:
    """Runs an attack of a kind that a plugin brought.

    Args:
        method: The attack's name.
        run: A run's folder, or its name under the runs folder. None is the newest complete run.
        data: Where the run's data is, if it has moved.
        settings: Overrides by dotted key, as --set gives them.
        trust: Whether to import the code that the run names.
        progress: Called with each event of the work. The events are internal.

    Example:
        load_plugin("examples/label_inference.py")
        attack_custom("highest-output").figures
    """
    spec = installed().in_section("custom", method)
    if (kind := kinds().get(spec.kind)) is None:
        raise InputError(f"No plugin provides the kind '{spec.kind}'.", "Load it with --plugin.")
    with trusting(trust):
        case = open_case(run, data, settings, progress)
        kind.require(case, spec)
        return cast(CustomDocument, kind.judge(case.seen_by(spec), spec, kind.call(case, spec))[0])


def score_path(path: str | Path | None) -> Path | None:
    opening = ",".join(_SCORE_COLUMNS[:6])
    return None if path is None else replaceable_file(path, "--scores", "a file of scores", opening)


def write_scores(
    path: Path, case: RunCase, rows: Ints, scores: Floats, flagged: Flags, guess: Ints | None = None
) -> None:
    """`--scores`: one CSV row for each evaluated record."""
    dataset, truth = case.dataset, case.truth
    # Both nobody and an owner that is not known come out empty.
    names, in_test = np.array([*truth.clients, ""], dtype=object), rows >= dataset.train_size
    guess = np.full(len(rows), -1) if guess is None else guess
    columns = (
        *(rows, truth.member[rows].astype(int), names[truth.owner[rows]]),
        *(scores, flagged.astype(int), names[guess]),
        np.array(dataset.group_names, dtype=object)[dataset.label_groups[rows]],
        *(np.where(in_test, "test", "train"), rows - in_test * dataset.train_size),
    )
    lines = zip(*(column[np.argsort(rows)].tolist() for column in columns), strict=True)
    write_atomically(path, as_csv([_SCORE_COLUMNS, *lines]))
