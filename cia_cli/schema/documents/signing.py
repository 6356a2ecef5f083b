"""What a signed report rests on besides the figures: what was audited, and how to go on with it."""

from typing import Any, Literal

from pydantic import Field

from cia_cli.schema.documents.base import Part


class Digest(Part):
    role: str
    """What it is to the audit, such as the weights or the members."""
    name: str
    """Without its folder."""
    sha256: str
    of: Literal["file", "stored", "folder", "records"]
    """`file`: a file that was handed over. `stored`: the file at that path in the run. `folder`:
    the sorted list that sha256sum gives of its files. `records`: the records as cia read them."""


class Subject(Part):
    """What was audited."""

    model: str
    digests: list[Digest]
    group_column: str | None = None


class Reopening(Part):
    """What a later command needs to open the run as this one did."""

    trust: bool = False
    """Whether the run names code."""
    plugins: list[str] = Field(default_factory=list)
    settings: dict[str, Any] = Field(default_factory=dict)
    """Those that were given, and that the run does not keep."""


class FollowUp(Part):
    """What can be done with the run, from which the report's commands follow."""

    source: Literal["simulated", "recorded", "predictions", "estimator"]
    reopening: Reopening = Reopening()
    vouched: list[str] = Field(default_factory=list)
    """All the facts that the user stated, whether or not a premise rests on them."""
    ranked: bool = False
    """Whether this audit wrote --riskiest."""
    larger_split: dict[str, int] = Field(default_factory=dict)
    """Settings with which a new simulation holds more records out. Empty if none can be spared."""
    no_protection: Literal["model", "records"] | None = None
    """What `cia protect` would lack: a model that it can train again, or records enough."""
    sensitive: str | None = None
    """A column on which attribute inference can be tried."""
    writes_text: bool = False
    reconstruction: list[str] = Field(default_factory=list)
    """The flags with which `cia attack reconstruct` runs on it."""
    no_reconstruction: str | None = None
    """Why there are no such flags."""
