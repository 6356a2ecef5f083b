"""A calibration: the evidence of pictures whose membership is known, as one JSON file."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import AwareDatetime, Field, model_validator

from cia_cli.base.arrays import Floats
from cia_cli.base.errors import InputError
from cia_cli.base.files import read_versioned
from cia_cli.diffusion.options import PipelineOptions
from cia_cli.pictures.findings import Finding
from cia_cli.pictures.request import Method
from cia_cli.pictures.source import FEWEST, Source
from cia_cli.schema.documents.base import Figure, Part
from cia_cli.schema.documents.t2i import T2ICounts, T2ISetup
from cia_cli.stats.intervals import share
from cia_cli.stats.thresholds import Threshold
from cia_cli.threat.pictures import Evidence

FILE = "calibration.json"
SHADOW = "shadow.safetensors"
FORMAT: Literal[2] = 2
_AGAIN = "Make it again with `cia t2i calibrate`."


class StoredMethod(Part):
    version: str
    options: dict[str, Any]
    inputs: list[str]


class StoredEvidence(Part):
    score: float
    features: dict[str, list[float]]
    ways: int = 1
    """Of how many orientations and captions it is the best."""


class StoredPicture(Part):
    digest: str
    captioned: bool
    evidence: dict[str, StoredEvidence]
    looks: list[list[float]] | None = None
    """Format 1 has none."""


class Calibration(Part):
    format: Literal[1, 2] = FORMAT
    created: AwareDatetime
    cia_version: str
    setup: T2ISetup
    model_options: PipelineOptions
    methods: dict[str, StoredMethod]
    members: list[StoredPicture]
    non_members: list[StoredPicture] = Field(min_length=1)
    shadow_pictures: list[str] = Field(default_factory=list)
    """The digests of those that trained the shadow, which lies beside this file."""

    @model_validator(mode="after")
    def _is_whole(self) -> "Calibration":
        if any(p.evidence.keys() != self.methods.keys() for p in self.pictures):
            raise ValueError("a picture lacks a method's evidence")
        if any(set(method.inputs) - self.methods.keys() for method in self.methods.values()):
            raise ValueError("a method lacks one that it builds on")
        if len({p.looks and tuple(map(len, p.looks)) for p in self.non_members}) > 1:
            raise ValueError("a picture lacks some of its looks")
        return self

    @property
    def source(self) -> Source | None:
        looks = [picture.looks for picture in self.non_members if picture.looks]
        return Source.of(looks) if len(looks) >= FEWEST else None

    @property
    def pictures(self) -> list[StoredPicture]:
        return [*self.members, *self.non_members]

    @classmethod
    def read(cls, folder: Path) -> "Calibration":
        path = folder / FILE
        if not path.is_file():
            raise InputError(
                f"{folder} is not a calibration: it has no {FILE}.",
                "Give the folder that `cia t2i calibrate` printed.",
            )
        return read_versioned(path, "format", FORMAT, _AGAIN, cls)

    def fitted_on(self, method: Method) -> T2ICounts | None:
        members, non_members = len(self.members), len(self.non_members)
        if method.spec.fit is None or not can_fit(members, non_members):
            return None
        return T2ICounts(members=members, non_members=_share_to_fit(members, non_members))

    def threshold_size(self, method: Method) -> int:
        fitted = self.fitted_on(method)
        return len(self.non_members) - (fitted.non_members if fitted else 0)

    def judge(self, method: Method) -> "Judge":
        """Fits the method, if it is one that is fitted, and scores the other non-members."""
        stored = [picture.evidence[method.name] for picture in self.pictures]
        known = [Evidence(each.score, each.features) for each in stored]
        members, non_members = known[: len(self.members)], known[len(self.members) :]
        score: Callable[[Evidence], float] = lambda evidence: evidence.score  # noqa: E731
        of_members = np.array([each.score for each in members])
        if method.spec.fit and (fitted := self.fitted_on(method)):
            fit = replace(method.spec, code=method.spec.fit).load()
            score = fit(members, non_members[: fitted.non_members], method.options)
            # The members fitted it, so their scores say nothing of other members'.
            non_members, of_members = non_members[fitted.non_members :], np.empty(0)
        reference = np.array([score(one) for one in non_members])
        ways = np.quantile([p.evidence[method.name].ways for p in self.non_members], 0.25)
        return Judge(score, reference, of_members, method.spec.decision, int(ways))


@dataclass(frozen=True)
class Judge:
    """A method's scoring function, and the scores of pictures that it was not fitted on."""

    score: Callable[[Evidence], float]
    reference: Floats
    members: Floats
    decision: float | None
    ways: int = 1
    """Most of the reference's scores are the best of at least so many."""

    def scores(self, findings: Sequence[Finding]) -> Floats:
        return np.array([self.score(finding.evidence) for finding in findings])

    def members_found(self, fpr: float) -> Figure | None:
        return self.threshold(fpr).measure(self.members, share) if len(self.members) else None

    def threshold(self, fpr: float) -> Threshold:
        if self.decision is None:
            return Threshold.calibrated(self.reference, fpr)
        return Threshold(float(np.nextafter(self.decision, -np.inf)))


def can_fit(members: int, non_members: int) -> bool:
    return _share_to_fit(members, non_members) >= 2


def _share_to_fit(members: int, non_members: int) -> int:
    return min(members, non_members // 3)
