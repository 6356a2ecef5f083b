"""Does a single mistake turn an audit that is above its limit into a pass?

python -m benchmarks.mistakes [NAME ...]

Each limit is 95% of the TPR that the correct audit finds, so a mistake need not hide much. The user
vouches for every fact that the mistake leaves true.
"""

import sys
import tempfile
from contextlib import chdir
from functools import cache
from importlib import import_module

import cia_cli
from benchmarks.mistakes.correct import FIGURES, MISTAKES

FACTS = {"model", "members", "non-members", "independence", "no-base"}


def audited(hand_over, limits, vouch):
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        return cia_cli.audit(**hand_over(), fail_above=limits, vouch=sorted(vouch))


def found(audit, figure):
    trials = audit.adversary(figure.partition(".")[0]).tried
    return max((trial.rates[0].tpr.value for trial in trials if trial.rates[0].tpr), default=0)


@cache
def limit_of(source):
    audit = audited(source, {FIGURES[source]: 1}, FACTS)
    assert audit.gate[0].outcome == "within", audit.gate
    tpr = found(audit, FIGURES[source])
    print(f"The correct audit, {source.__name__}, finds {tpr:.0%}.")
    return {FIGURES[source]: 0.95 * tpr}


def outcome(source, mistake, falsifies):
    limits = limit_of(source)
    try:
        audit = audited(mistake, limits, FACTS - {*falsifies})
    except cia_cli.CiaError as error:
        return "refused", error.cause
    (judged,) = audit.gate
    return judged.outcome, f"finds {found(audit, FIGURES[source]):.0%}; {judged.reason or ''}"


if __name__ == "__main__":
    for module in ("foreseen", "reviewed"):
        import_module(f"benchmarks.mistakes.{module}")
    chosen = [each for each in MISTAKES if each[1].__name__ in sys.argv[1:]] or MISTAKES
    passed = 0
    for source, mistake, falsifies in chosen:
        result, why = outcome(source, mistake, falsifies)
        passed += result == "within"
        print(f"{source.__name__}, {mistake.__name__}: {result} ({why})", flush=True)
    print(f"{passed} of {len(chosen)} mistakes pass")
