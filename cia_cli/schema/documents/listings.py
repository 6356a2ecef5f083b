"""The documents of `cia runs`, `cia plugins` and `cia profiles`."""

from datetime import datetime
from typing import Any, Literal

from cia_cli.schema.documents.base import Document, Figure, Part


class RunEntry(Part):
    run: str
    created: datetime
    state: Literal["complete", "unfinished", "diverged", "damaged", "unreadable"]
    problem: str | None = None
    data: str | None = None
    clients: int | None = None
    rounds: int | None = None
    rounds_planned: int | None = None
    test_accuracy: Figure | None = None


class RunsDocument(Document):
    runs: list[RunEntry]


class PluginEntry(Part):
    kind: str
    name: str
    version: str
    view: str
    summary: str
    paper: str
    options: dict[str, Any]
    """Each option with its default, or null where it has none."""


class PluginsDocument(Document):
    plugins: list[PluginEntry]
    problems: list[str]


class ProfileEntry(Part):
    name: str
    description: str
    toml: str


class ProfilesDocument(Document):
    profiles: list[ProfileEntry]
