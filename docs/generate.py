"""Writes docs/commands.md and docs/schemas/ from the code. `make docs` runs it."""

import json
from collections.abc import Iterator
from pathlib import Path

from typer.main import get_command

from cia_cli.commands.main import app
from cia_cli.schema import manifest
from cia_cli.schema.documents import attacks, audit, listings, sweep, t2i, training
from cia_cli.schema.documents import participant as participant

DOCS = Path(__file__).parent
MODELS = {
    "audit": audit.AuditDocument,
    "sweep": sweep.SweepDocument,
    "fl-train": training.TrainingDocument,
    "attack-mia": attacks.MembershipDocument,
    "attack-sia": attacks.SourceDocument,
    "attack-chain": attacks.ChainDocument,
    "attack-custom": attacks.CustomDocument,
    "attack-embedding": participant.EmbeddingDocument,
    "attack-property": participant.PropertyDocument,
    "t2i-infer": t2i.T2IInferenceDocument,
    "t2i-calibrate": t2i.T2ICalibrationDocument,
    "t2i-evaluate": t2i.T2IEvaluationDocument,
    "t2i-testbed": t2i.T2ITestbedDocument,
    "runs": listings.RunsDocument,
    "plugins": listings.PluginsDocument,
    "profiles": listings.ProfilesDocument,
    "run-manifest": manifest.Manifest,
    "run-round": manifest.RoundMarker,
}


def schemas() -> dict[str, dict]:
    return {name: model.model_json_schema(mode="serialization") for name, model in MODELS.items()}


def command_reference() -> str:
    heading = "# Commands\n\n`make docs` writes this page from the commands' `--help`.\n"
    return "\n".join([heading, *_sections(get_command(app), "cia")])


def _sections(command, name: str) -> Iterator[str]:
    if hasattr(command, "commands"):
        for word, subcommand in command.commands.items():
            yield from _sections(subcommand, f"{name} {word}")
        return
    rows = "".join(map(_row, command.params))
    yield f"## {name}\n\n{command.help}\n\n| Option | Meaning | Default |\n|---|---|---|\n{rows}"


def _row(option) -> str:
    spelling = " / ".join([*option.opts, *option.secondary_opts])
    if option.param_type_name == "argument":
        spelling = option.metavar or spelling.upper()
    elif option.metavar:
        spelling += f" {option.metavar}"
    if option.required:
        default = "required"
    elif isinstance(option.show_default, str):
        default = option.show_default
    else:
        default = "" if option.default in (None, False) else option.default
    cells = (str(cell).replace("|", "\\|") for cell in (f"`{spelling}`", option.help, default))
    return f"| {' | '.join(cells)} |\n"


if __name__ == "__main__":
    (DOCS / "commands.md").write_text(command_reference(), encoding="utf-8")
    (DOCS / "schemas").mkdir(exist_ok=True)
    for name, schema in schemas().items():
        (DOCS / "schemas" / f"{name}.json").write_text(json.dumps(schema, indent=1) + "\n")
