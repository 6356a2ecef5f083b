"""What to do next, as shell commands that each have their reason as a comment."""

import shlex

from cia_cli.schema.documents.audit import Findings
from cia_cli.verdict.severity import severity

_FEW_TRAINED = 0.5
_FROM_A_TABLE = "cia audit --predictions FILE"


def next_steps(findings: Findings, run: str) -> list[str]:
    name, steps = shlex.quote(run), []

    def again(suffix: str, flags: str) -> str:
        return f"cia audit --profile {name} {flags} --out {shlex.quote(f'{run}-{suffix}')}"

    if findings.from_predictions:
        if findings.problems:
            steps.append((_FROM_A_TABLE, "after mending what the failed premises name"))
        elif any(each.why == "gap" for each in findings.skipped):
            steps.append((_FROM_A_TABLE, "with ref1_ columns from a model of other records"))
    elif findings.problems and findings.rows is None:
        given = "--members PATH --non-members PATH"
        steps.append((f"cia audit {name} {given}", "after mending what the failed premises name"))
    if any(each.why == "choice" for each in findings.skipped):
        steps.append((f"cia audit {name}", "run the attacks that were left out"))
    blind = any(each.control.outcome == "missed" for each in findings.adversaries)
    if blind and findings.recorded and not findings.from_predictions:
        steps.append((f"cia audit {name} --set training.KEY=VALUE", "say how the clients trained"))
    if findings.claim_is_untested:
        own = "cia canaries --data PATH --count 400 --out canaries"
        simulated = again("canaries", "--canaries 100")
        steps.append((own if findings.recorded else simulated, "test the claimed epsilon"))
    elif findings.verdict == "leak" and not (findings.claim or findings.from_predictions):
        if findings.recorded:
            steps.append(("cia sweep --profile defences --data PATH", "see which defence holds"))
        else:
            steps.append((again("dp", "--defence dp-sgd"), "train again with privacy"))
            steps.append((f"cia compare {name} {shlex.quote(f'{run}-dp')}", "see what it costs"))
    if trained_on_few(findings):
        steps.append((again("larger", "--set split.members=0.8"), "train on more of the rows"))
    if severity(findings) == "none found":
        flags = "".join(f" --vouch {fact}" for fact in findings.vouched)
        gate = f"--fail-above {findings.widest.name}.tpr=0.05"
        steps.append((f"cia audit {name}{flags} {gate}", "gate it"))
    return [f"{command}  # {why}" for command, why in steps]


def trained_on_few(findings: Findings) -> bool:
    return bool(findings.rows and (findings.rows_trained or 0) < _FEW_TRAINED * findings.rows)
