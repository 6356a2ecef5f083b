"""An attack's evidence in the forms that the cache and the live display take."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.nn.functional import adaptive_avg_pool2d

from cia_cli.core.cache import Tensors
from cia_cli.diffusion.pictures import printable
from cia_cli.diffusion.target import Target
from cia_cli.threat.pictures import Evidence, Query, Status

Group = Sequence[tuple[Path, Query]]
"""The queries that an attack is given together, each with the file that it came from."""

_FEATURE = "feature "
_LARGEST_KEPT = 256
_THUMBNAIL = 16


@dataclass(frozen=True)
class Finding:
    evidence: Evidence
    caption: str
    seconds: float
    """What it took when it was computed."""
    ways: Sequence[Evidence] = ()
    """For each way in which a trainer may have read the picture. `evidence` is the best of them."""

    @classmethod
    def read(cls, entry: Tensors) -> "Finding":
        features = {
            name.removeprefix(_FEATURE): entry[name].tolist()
            for name in sorted(entry)
            if name.startswith(_FEATURE)
        }
        generations = entry["generations"] / 255 if "generations" in entry else None
        evidence = Evidence(float(entry["score"]), features, generations, entry.get("token"))
        return cls(evidence, bytes(entry["caption"].tolist()).decode(), float(entry["seconds"]))


def stored(evidence: Evidence, caption: str, seconds: float) -> Tensors:
    numbers: dict[str, object] = {"score": evidence.score, "seconds": seconds}
    numbers |= {_FEATURE + name: list(values) for name, values in evidence.features.items()}
    entry = {name: torch.tensor(values, dtype=torch.float64) for name, values in numbers.items()}
    entry["caption"] = torch.tensor(list(caption.encode(errors="replace")), dtype=torch.uint8)
    if evidence.generations is not None:
        side = min(_LARGEST_KEPT, evidence.generations.shape[-1])
        entry["generations"] = _as_bytes(evidence.generations, side)
    if evidence.token is not None:
        entry["token"] = evidence.token.cpu().clone()
    return entry


class Preview:
    """An attack at work: its `status`, the `values` by the pictures' names, and `thumbnails`.

    Those are squares of RGB bytes: the first query and, once there is one, its best generation.
    """

    def __init__(self, target: Target, group: Group, status: Status) -> None:
        shown = group[0][1].pixels[None]
        if status.pictures is not None:
            shown = torch.cat([shown, target.screened(status.pictures[:1]).cpu()])
        squares = _as_bytes(shown, _THUMBNAIL).movedim(1, 3)
        self.thumbnails = [square.numpy().tobytes() for square in squares]
        names = (printable(path.name) for path, _ in group)
        self.status = status
        self.values = list(zip(names, status.values.nan_to_num().tolist(), strict=True))


def _as_bytes(pixels: torch.Tensor, side: int) -> torch.Tensor:
    return (255 * adaptive_avg_pool2d(pixels.cpu(), side)).round().byte()
