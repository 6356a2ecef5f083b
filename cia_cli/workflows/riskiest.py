"""`--riskiest`: every member by its row in the user's file, the most exposed first."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from cia_cli.base.arrays import Floats, Ints
from cia_cli.base.errors import InputError, NotApplicableError
from cia_cli.base.files import as_csv, replaceable_file, user_path, write_atomically
from cia_cli.base.progress import Note
from cia_cli.data.named import locate
from cia_cli.data.origins import Origin, member_origins, training_origins
from cia_cli.kinds.audit.selection import Selection
from cia_cli.kinds.membership import rates_for, scored
from cia_cli.runs.fed_rows import MEMBERS, read_places
from cia_cli.schema.documents.audit import Findings, Ranking
from cia_cli.schema.registry import installed
from cia_cli.schema.specs import MembershipAttack
from cia_cli.sources.remembered import has_own_rows
from cia_cli.sources.run_case import RunCase
from cia_cli.stats.thresholds import p_values

_COLUMNS = ("row", "file", "score", "p_value", "adversary", "attack")
_REMEDY = "For --riskiest, let an attack on the final model run too, such as loss."


def ranking_path(path: str | Path, selection: Selection, *outputs: str | Path | None) -> Path:
    """Checked before the work. The `outputs` are the others of the same command."""
    path = replaceable_file(path, "--riskiest", "a ranking of members", ",".join(_COLUMNS))
    if path.resolve() in (user_path(each).resolve() for each in outputs if each):
        raise InputError(f"--riskiest {path} is also --scores or --out.", "Give it its own path.")
    if not any(spec.kind == MembershipAttack.kind for spec in selection.chosen):
        raise InputError("None of the chosen attacks can rank all the members.", _REMEDY)
    return path


def write_ranking(path: Path, case: RunCase, findings: Findings) -> Ranking:
    """By the widest view's attack. Only a participant leaves members to the next: its own."""
    case.listener(Note("Scoring every member for --riskiest"))
    # A canary is no record of the user's.
    left = np.flatnonzero(case.truth.member & (case.truth.role != "planted"))
    origins, lines = _origins(case), list[tuple[int, str, float, float, str, str]]()
    for attacker, spec in _attacks(case, findings):
        rows = left[~attacker.held_by_participant[left]] if spec.view == "participant" else left
        if len(rows):
            scores, chances = _judged(attacker, spec, rows)
            each = zip(rows.tolist(), scores.tolist(), chances.tolist(), strict=True)
            for row, score, p_value in each:
                place, file = origins[row]
                lines.append((place, file, score, p_value, spec.view, spec.name))
            left = np.setdiff1d(left, rows)
    if len(left):
        cause = f"The audit is stored, but none of its attacks can rank {len(left):,} members."
        raise NotApplicableError(cause, _REMEDY)
    lines.sort(key=lambda line: (line[3], -line[2]))
    write_atomically(path, as_csv([_COLUMNS, *lines]))
    rate = rates_for(case)[0]
    flagged = sum(line[3] <= rate * (1 + 1e-9) for line in lines)
    return Ranking(file=str(path), members=len(lines), flagged=flagged, fpr_target=rate)


def _attacks(case: RunCase, findings: Findings) -> Iterator[tuple[RunCase, MembershipAttack]]:
    """Each adversary's strongest attack among those that can score any record, the widest first."""
    specs = installed().of_kind(MembershipAttack)
    for adversary in findings.adversaries[::-1]:
        able = [t for t in adversary.tried if specs[t.method].kind == MembershipAttack.kind]
        if able:
            best = max(able, key=lambda t: (t == adversary.strongest, t.strength or 0))
            yield case.as_participant(best.participant or case.participant), specs[best.method]


def _judged(case: RunCase, spec: MembershipAttack, rows: Ints) -> tuple[Floats, Floats]:
    """The scores and p-values of those members. None is scored by an attack that was told of it.

    An attack that learns from known members would find them again. So for those it learns afresh,
    from as many other members. The larger of the two p-values holds whichever gave the score.
    """
    is_known = (case.truth.role[rows] == "fit") & ("known_members" in spec.granted)
    turns = [(case, ~is_known)]
    if is_known.any():
        role, known = case.truth.role.copy(), case.rows("fit", member=True)
        role[known] = "unused"
        role[case.rows("evaluate", "select", "unused", member=True)[: len(known)]] = "fit"
        turns.append((replace(case, truth=replace(case.truth, role=role)), is_known))
    scores, nulls, calibration = np.empty(len(rows)), [], case.rows("calibrate")
    for told, among in turns:
        found = scored(told, spec, case.dataset.records[np.append(rows[among], calibration)])
        scores[among], null = np.split(found, [among.sum()])
        nulls.append(null)
    return scores, np.max([p_values(scores, null) for null in nulls], axis=0)


def _origins(case: RunCase) -> list[Origin]:
    """The members are among the first rows of the data set, in the order in which they came."""
    profile, recording = case.profile, case.run.manifest.recording
    source, count = profile.records.members or profile.data.source, case.dataset.train_size
    if has_own_rows(case.run, profile):
        places = enumerate(read_places(case.run.folder))
        return [(n, MEMBERS) if row is None else (row, "train_dataset") for n, row in places]
    if not (recording and recording.predictions):
        return training_origins(locate(source), profile.data, count)
    if Path(recording.predictions.records.members or "").is_absolute():
        return member_origins(locate(source), profile)
    # The table lies in the run, and is of an estimator's records as they were handed over.
    return [(row, "members") for row in range(count)]
