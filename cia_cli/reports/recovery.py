"""The findings and tables of the attacks that recover, for the terminal and the page alike."""

from dataclasses import dataclass

from cia_cli.reports.figures import percent
from cia_cli.schema.documents.base import Figure
from cia_cli.schema.documents.recovery import (
    AttributeDocument,
    ExtractionDocument,
    ReconstructionDocument,
    SecretsDocument,
)

Recovery = AttributeDocument | SecretsDocument | ExtractionDocument | ReconstructionDocument
_WHO = {
    "model": "Holder of the model",
    "participant": "Participant",
    "aggregate": "Secure aggregation",
    "server": "Server",
}


@dataclass(frozen=True)
class Account:
    title: str
    headings: list[str]
    rows: list[list[str]]
    note: str
    finding: str
    leak: bool


def account(document: Recovery) -> Account:
    if isinstance(document, AttributeDocument):
        return _attribute(document)
    if isinstance(document, SecretsDocument):
        return _secrets(document)
    if isinstance(document, ExtractionDocument):
        return _extraction(document)
    return _reconstruction(document)


def _attribute(document: AttributeDocument) -> Account:
    column, leaking = document.column, [each for each in document.adversaries if each.leak]
    finding = f"No attacker names the {column} of members more often than that of outsiders."
    if leaking:
        worst = max(leaking, key=lambda each: each.accuracy.value)
        finding = (
            f"From the rest of a member's row, its {column} is recovered for "
            f"{worst.accuracy.value:.0%}, where a guess gets {worst.baseline.value:.0%}."
        )
    rows = [
        [_WHO[each.view], *map(percent, (each.accuracy, each.baseline, each.non_members))]
        for each in document.adversaries
    ]
    tried = f"{document.values} {'ranges' if document.in_ranges else 'values'}"
    note = (
        f"Each of {tried} is tried, by {', '.join(each.name for each in document.plugins)}. The "
        "baseline is the best guess at the same members from the other columns, without the model."
    )
    headings = ["Attacker", "Members", "Baseline", "Non-members"]
    return Account(f"Hidden column: {column}", headings, rows, note, finding, bool(leaking))


def _secrets(document: SecretsDocument) -> Account:
    found, counts = document.secrets, document.counts
    leaking = [each for each in found.exposures if each.leak]
    taken = round(found.extracted.value * counts.members)
    finding = (
        f"Of {counts.members} planted secrets, {taken} can be extracted from the final model in "
        f"{found.guesses} guesses, and {round(found.baseline.value * counts.non_members)} of "
        f"{counts.non_members} withheld ones."
    )
    if leaking:
        worst = max(leaking, key=lambda each: each.planted.value)
        finding += f" Their exposure reaches {worst.planted.value:.1f} bits."
    rows = [
        [f"{_WHO[e.view]}, {e.method}", _number(e.planted), _number(e.withheld), percent(e.first)]
        for e in found.exposures
    ]
    note = (
        f"Exposure is how many of a secret's {found.bits:.1f} bits an attacker is spared. Chance "
        f"gives 1.4. Ranks among {found.decoys:,} decoys show up to "
        f"{(found.decoys + 1).bit_length() - 1}; --set attack.decoys=N shows more."
    )
    headings = ["Attacker", "Planted, bits", "Withheld", "Above all decoys"]
    return Account(f"Secrets: {found.pattern}", headings, rows, note, finding, bool(leaking))


def _extraction(document: ExtractionDocument) -> Account:
    found, counts = document.extraction, document.counts
    rows = [
        ("Members", found.members, found.sampled.members),
        ("Non-members", found.non_members, found.sampled.non_members),
        *([("Members, under the base", found.base, found.sampled.base)] if found.base else []),
    ]
    finding = "The records are too short to tell how much text the model repeats."
    note = "A record needs a prompt, and several tokens after it that are its own."
    if found.members and found.non_members:
        finding = (
            "Given the start of a record, the model continues it word for word for "
            f"{found.members.value:.1%} of the members and {found.non_members.value:.1%} of the "
            "non-members."
        )
        if not found.leak:
            finding += " That shows no leak, but records that are not repeated may be recognised."
        note = (
            f"The model is asked for the last tokens of {counts.members:,} members and "
            f"{counts.non_members:,} non-members, typically {found.tokens}, given all before them. "
            "Common phrases are repeated without having been trained on."
        )
        note += f" {found.too_short:,} record(s) were too short." if found.too_short else ""
        note += "" if found.base else " No base that differs from the model is known."
    headings = ["Records", "Greedy decoding", f"Within {found.tries} samples"]
    cells = [[name, percent(greedy), percent(_rounded(sampled))] for name, greedy, sampled in rows]
    return Account("Text that the model repeats", headings, cells, note, finding, found.leak)


def _reconstruction(document: ReconstructionDocument) -> Account:
    found = document.reconstruction
    pictures = found.measure == "psnr"
    measure, shown = ("Mean PSNR, dB", _number) if pictures else ("Columns right", percent)
    rows = [
        ["Behind the update", percent(found.recovered), shown(found.similarity)],
        ["Baseline: never trained", percent(found.baseline), shown(found.baseline_similarity)],
    ]
    least = found.threshold
    rule = f"at {least:g} dB" if pictures else f"with {least:.0%} of its columns"
    whose = "all clients" if found.client is None else f"client {found.client}"
    note = (
        f"Round {found.round}, {whose}: {found.records:,} record(s), {found.steps:,} step(s) of "
        f"training. Each is paired with one of {found.guesses:,} guess(es), and counts {rule}."
    )
    if document.malicious:
        note += " The run is now marked as attacked by a malicious server."
    who = "A malicious server" if document.malicious else "The server"
    count = round(found.recovered.value * found.records)
    finding = "The guesses are no nearer to these records than to others. That does not make the "
    finding += "update safe: `cia audit` shows whether its records can be recognised."
    if found.leak and count:
        finding = f"{who} recovers {count:,} of the {found.records:,} record(s)."
    elif found.leak:
        finding = "No record is recovered, but the guesses are nearer to them than to others."
    title = f"Reconstruction: {found.method}"
    return Account(title, ["Records", "Recovered", measure], rows, note, finding, found.leak)


def _rounded(share: Figure | None) -> Figure | None:
    """A probability is never quite 0, and would be shown with all its zeros."""
    return share and share.model_copy(update={"value": round(share.value, 4)})


def _number(figure: Figure) -> str:
    return f"{figure.value:.1f} [{figure.low:.1f}, {figure.high:.1f}]"
