"""A model's metrics at each site."""

from pydantic import Field

from cia_cli.schema.documents.base import Figure, Part


class SiteQuality(Part):
    name: str
    records: int
    """How many of the held-out records are its own."""
    metrics: dict[str, Figure | None] = Field(default_factory=dict)
    """Empty if those are too few."""


class SiteFigure(Figure):
    """A metric at the site that has the worst value of it."""

    site: str
