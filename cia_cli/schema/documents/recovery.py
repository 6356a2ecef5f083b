"""The documents of the attacks that recover what was not known. None holds a recovered record."""

from typing import Literal

from cia_cli.schema.documents.attacks import AttackDocument
from cia_cli.schema.documents.base import Figure, Part
from cia_cli.schema.specs import ViewName


class AttributeFigures(Part):
    view: ViewName
    method: str
    """The membership attack that ranked the values."""
    accuracy: Figure
    """The share of the members whose value it names."""
    baseline: Figure
    """The same for the best guess from the other columns, without the model."""
    non_members: Figure
    """The attack's accuracy on records that never trained."""
    non_member_baseline: Figure
    leak: bool


class AttributeDocument(AttackDocument):
    attack: Literal["attribute"] = "attribute"
    column: str
    values: int
    """How many were tried."""
    in_ranges: bool
    """Whether those are ranges of a number."""
    attribute: AttributeFigures
    """That of the adversary with the widest view."""
    adversaries: list[AttributeFigures]
    sheet: str | None = None

    def leak_to(self, view: ViewName) -> tuple[str, bool] | None:
        own = (each for each in self.adversaries if each.view == view)
        return next(((f"attribute {self.column}", each.leak) for each in own), None)


class SecretExposure(Part):
    """Mean exposures in bits, by one way of ranking. Chance gives about 1.4."""

    view: ViewName
    method: str
    planted: Figure
    withheld: Figure
    first: Figure
    """The share of the planted secrets that outrank every decoy."""
    leak: bool


class Secret(Part):
    text: str
    planted: bool
    exposure: float
    """By the final model's likelihood."""
    extracted: bool


class SecretFigures(Part):
    pattern: str
    bits: float
    """Of a secret, which is the most that its exposure can be."""
    decoys: int
    guesses: int
    extracted: Figure
    """The share of the planted secrets that are among the final model's guesses."""
    baseline: Figure
    """The same of the withheld ones."""
    exposures: list[SecretExposure]
    each: list[Secret]


class SecretsDocument(AttackDocument):
    attack: Literal["secrets"] = "secrets"
    secrets: SecretFigures

    def leak_to(self, view: ViewName) -> tuple[str, bool]:
        usable = (each for each in self.secrets.exposures if each.view in ("model", view))
        return "secrets exposure", any(each.leak for each in usable)


class Repeated(Part):
    """The shares of the records that a model continues word for word. Null: none is long enough."""

    members: Figure | None
    non_members: Figure | None
    base: Figure | None
    """That of the members under the base. It is also null where no base is known."""


class ExtractionFigures(Repeated):
    """By greedy decoding."""

    sampled: Repeated
    """The shares that are expected within `tries` samples at temperature 1."""
    tries: int
    tokens: int | None
    """The median length of the continuations."""
    too_short: int
    """How many evaluated records were left out, for having too few tokens of their own."""
    leak: bool
    """Whether members are repeated more often than non-members, beyond chance."""


class ExtractionDocument(AttackDocument):
    attack: Literal["extract"] = "extract"
    extraction: ExtractionFigures

    def leak_to(self, view: ViewName) -> tuple[str, bool] | None:
        """Wider views hold the model's. That nothing is repeated makes none count as tested."""
        return ("extraction", True) if self.extraction.leak and view == "model" else None


class ReconstructionFigures(Part):
    method: str
    round: int
    client: str | None
    """Null for all who took part."""
    records: int
    steps: int
    """Of training, behind the update."""
    guesses: int
    measure: Literal["psnr", "columns"]
    """Decibels for a picture, and for a row the share of its columns that are right."""
    threshold: float
    """From which a record counts as recovered."""
    recovered: Figure
    baseline: Figure
    """The same share of like records that did not train."""
    similarity: Figure
    """The mean of the measure."""
    baseline_similarity: Figure
    leak: bool


class ReconstructionDocument(AttackDocument):
    attack: Literal["reconstruct"] = "reconstruct"
    reconstruction: ReconstructionFigures
    malicious: bool
    """Whether the server tampered with the model that it sent."""
    sheet: str | None = None
