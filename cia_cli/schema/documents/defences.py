"""How a run was defended."""

from typing import Any

from cia_cli.schema.documents.base import Part
from cia_cli.schema.specs import ViewName


class Guarantee(Part):
    """Differential privacy for each record over the whole run, as `epsilon` and `delta`."""

    epsilon: float
    delta: float


class DefenceUse(Part):
    name: str
    version: str
    summary: str
    options: dict[str, Any]
    view: ViewName
    """The widest view that it leaves an attacker."""
    guarantee: Guarantee | None
    """That of the least protected client."""
