"""Writes docs/commands.md and docs/schemas/ from the code. `make docs` runs it."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path

from typer.main import get_command

from cia_cli.commands.main import app
from cia_cli.schema import manifest
from cia_cli.schema.documents import attacks, audit, comparison, listings, protect, t2i, training
from cia_cli.schema.documents import participant as participant
from cia_cli.schema.documents import recovery as recovery

DOCS = Path(__file__).parent
HEADING = """# Commands

`make docs` writes this page from `--help`. Each command also takes
[shared options](#shared-options).
"""
MODELS = {
    "audit": audit.AuditDocument,
    "compare": comparison.ComparisonDocument,
    "canaries": comparison.CanariesDocument,
    "sweep": comparison.SweepDocument,
    "protect": protect.ProtectDocument,
    "fl-train": training.TrainingDocument,
    "attack-mia": attacks.MembershipDocument,
    "attack-sia": attacks.SourceDocument,
    "attack-chain": attacks.ChainDocument,
    "attack-custom": attacks.CustomDocument,
    "attack-embedding": participant.EmbeddingDocument,
    "attack-property": participant.PropertyDocument,
    "attack-attribute": recovery.AttributeDocument,
    "attack-secrets": recovery.SecretsDocument,
    "attack-extract": recovery.ExtractionDocument,
    "attack-reconstruct": recovery.ReconstructionDocument,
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
    """Each command with its own options, and then the others by the commands that share them."""
    commands = dict(_commands(get_command(app)))
    takers: dict[str, list[str]] = defaultdict(list)
    for name, command in commands.items():
        for option in command.params:
            takers[_entry(option)].append(name)
    entries: dict[tuple[str, ...], str] = defaultdict(str)
    for entry, names in takers.items():
        entries[tuple(names)] += entry

    parts = [HEADING]
    for name, command in commands.items():
        parts += [f"## cia {name}\n", f"{command.help}\n", entries.pop((name,), "")]
    parts.append("## Shared options\n")
    for names in sorted(entries, key=len, reverse=True):
        parts += [f"### {_title(names, commands)}\n", entries[names]]
    return "\n".join(filter(None, parts))


def _commands(group, prefix: str = "") -> Iterator[tuple]:
    for word, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from _commands(command, f"{prefix}{word} ")
        else:
            yield prefix + word, command


def _title(names: Sequence[str], every: Iterable[str]) -> str:
    others = [name for name in every if name not in names]
    if 2 * len(others) < len(names):
        return f"All commands but {_joined(others)}" if others else "All commands"
    return _joined(names)


def _joined(names: Sequence[str]) -> str:
    """Such as `audit, attack mia/sia`."""
    groups = groupby((name.split() for name in names), key=lambda words: words[0])
    return ", ".join(
        f"{first} {'/'.join(word for words in each for word in words[1:])}".strip()
        for first, each in groups
    )


def _entry(option) -> str:
    spelling = " / ".join([*option.opts, *option.secondary_opts])
    if option.param_type_name == "argument":
        spelling = option.metavar or spelling.upper()
    elif option.metavar:
        spelling += f" {option.metavar}"
    default = option.show_default if isinstance(option.show_default, str) else option.default
    note = "" if default in (None, False) else f" Default: {default}."
    return f"- `{spelling}`: {option.help}{' Required.' if option.required else note}\n"


if __name__ == "__main__":
    (DOCS / "commands.md").write_text(command_reference(), encoding="utf-8")
    (DOCS / "schemas").mkdir(exist_ok=True)
    for name, schema in schemas().items():
        (DOCS / "schemas" / f"{name}.json").write_text(json.dumps(schema, indent=1) + "\n")
