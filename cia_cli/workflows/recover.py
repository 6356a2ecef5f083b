"""`cia attack attribute`, `secrets`, `extract` and `reconstruct`: recovering what was not known."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cia_cli.base.errors import InputError, NotApplicableError
from cia_cli.base.files import is_writable, require_unused, user_path
from cia_cli.base.progress import Listener, silent
from cia_cli.base.references import trusting
from cia_cli.data.variants import Variants
from cia_cli.kinds.membership import attackers_of
from cia_cli.kinds.reconstruction import RECONSTRUCTION
from cia_cli.kinds.recovery.attribute import AttributeSearch
from cia_cli.kinds.recovery.extraction import extraction_document, writes_text
from cia_cli.kinds.recovery.secrets import secrets_document
from cia_cli.runs.manifest import mark_tampered
from cia_cli.schema.documents.recovery import (
    AttributeDocument,
    ExtractionDocument,
    ReconstructionDocument,
    SecretsDocument,
)
from cia_cli.schema.registry import installed
from cia_cli.schema.specs import ReconstructionAttack
from cia_cli.sources.opening import open_case
from cia_cli.sources.run_case import RunCase
from cia_cli.workflows.sheets import attribute_sheet, reconstruction_sheet


def attack_attribute(
    column: str,
    *,
    method: str | None = None,
    run: str | Path | None = None,
    save: str | Path | None = None,
    data: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    trust: bool = False,
    progress: Listener = silent,
) -> AttributeDocument:
    """Attribute inference: a member's hidden value, from the rest of its row.

    Args:
        column: One of the table's input columns, or a label.
        method: The membership attack that ranks the values. None is one for each adversary.
        run: A run's folder, or its name under the runs folder. None is the newest complete run.
        save: A new folder for a sheet of the guesses, beside the true values.
        data: Where the run's data is, if it has moved.
        settings: Overrides by dotted key, as --set gives them.
        trust: Whether to import the code that the run names.
        progress: Called with each event of the work. The events are internal.

    Example:
        attack_attribute("sex", run="runs/first").attribute.accuracy
    """
    folder = _sheet_folder(save)
    with trusting(trust):
        case = _with_model(open_case(run, data, settings, progress))
        search = AttributeSearch(case, Variants.of(case.dataset, column))
        guesses = search.guesses(attackers := attackers_of(case, method))
        document = search.document(attackers, guesses)
    sheet = folder and attribute_sheet(folder, search, guesses)
    return document.model_copy(update={"sheet": sheet})


def attack_secrets(
    *,
    method: str | None = None,
    run: str | Path | None = None,
    data: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    trust: bool = False,
    progress: Listener = silent,
) -> SecretsDocument:
    """The exposure of the secrets that were planted in a language model, and their extraction.

    Args:
        method: The membership attack that ranks them too. None is one for each adversary.
        run: A run's folder, or its name under the runs folder. None is the newest complete run.
        data: Where the run's data is, if it has moved.
        settings: Overrides by dotted key, as --set gives them.
        trust: Whether to import the code that the run names.
        progress: Called with each event of the work. The events are internal.

    Example:
        attack_secrets(run="runs/first").secrets.extracted
    """
    with trusting(trust):
        case = _with_model(open_case(run, data, settings, progress))
        return secrets_document(case, attackers_of(case, method))


def attack_extract(
    *,
    run: str | Path | None = None,
    data: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    trust: bool = False,
    progress: Listener = silent,
) -> ExtractionDocument:
    """How much of its training text a language model repeats, beside non-members and its base.

    Args:
        run: A run's folder, or its name under the runs folder. None is the newest complete run.
        data: Where the run's data is, if it has moved.
        settings: Overrides by dotted key, as --set gives them.
        trust: Whether to import the code that the run names.
        progress: Called with each event of the work. The events are internal.

    Example:
        attack_extract(run="runs/first").extraction.members
    """
    with trusting(trust):
        case = _with_model(open_case(run, data, settings, progress))
        if not writes_text(case):
            raise NotApplicableError(
                "This attack has a model continue a text, and the run's task is another.",
                "Give a run that was trained or audited with --task language-model or "
                "encoder-decoder.",
            )
        return extraction_document(case)


def attack_reconstruct(
    method: str = "inversion",
    *,
    run: str | Path | None = None,
    client: str | None = None,
    round: int | None = None,
    save: str | Path | None = None,
    data: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    trust: bool = False,
    progress: Listener = silent,
) -> ReconstructionDocument:
    """Reconstruction: reads pictures or rows back out of one update.

    Args:
        method: A reconstruction attack from `cia plugins`. A malicious server marks the run.
        run: A run's folder, or its name under the runs folder. None is the newest complete run.
        client: Whose records to recover. None is the first, or in an aggregate everyone.
        round: The update's round. None is the first that is stored.
        save: A new folder for a sheet of the guesses, beside the originals.
        data: Where the run's data is, if it has moved.
        settings: Overrides by dotted key, as --set gives them.
        trust: Whether to import the code that the run names.
        progress: Called with each event of the work. The events are internal.

    Example:
        attack_reconstruct("malicious-server", run="runs/first").reconstruction.recovered
    """
    spec, folder = installed().find(ReconstructionAttack, method), _sheet_folder(save)
    with trusting(trust):
        case = _with_model(open_case(run, data, settings, progress))
        RECONSTRUCTION.require(case, spec)
        found = RECONSTRUCTION.call(case, spec, None if client is None else str(client), round)
        (document,) = RECONSTRUCTION.judge(case, spec, found)
    if document.malicious and case.run.is_writable:
        mark_tampered(case.run.folder, document.model_dump_json(indent=2))
    sheet = folder and reconstruction_sheet(folder, case, found)
    return document.model_copy(update={"sheet": sheet})


def _sheet_folder(save: str | Path | None) -> Path | None:
    """Checked before the work, so that none is lost."""
    if save is None:
        return None
    require_unused(folder := user_path(save), remedy := "Choose another --save.")
    if not is_writable(folder):
        raise InputError(f"Cannot write to the folder {folder}.", remedy)
    return folder


def _with_model(case: RunCase) -> RunCase:
    if "weights" not in case.offers:
        raise NotApplicableError(
            "This attack runs the model, and the run has only its predictions.",
            "Give a run that was trained or recorded.",
        )
    return case
