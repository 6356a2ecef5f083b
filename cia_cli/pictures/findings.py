"""An attack's evidence in the forms that the cache and the live display take."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.nn.functional import adaptive_avg_pool2d

from cia_cli.core.cache import Tensors
from cia_cli.diffusion.pictures import printable
from cia_cli.diffusion.target import Target
from cia_cli.schema.documents.t2i import Preview
from cia_cli.threat.pictures import Evidence, Query, Status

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


def preview(
    target: Target, paths: Sequence[Path], queries: Sequence[Query], status: Status
) -> Preview:
    """Thumbnails are the first query and, once there is one, its best generation."""
    shown = queries[0].pixels[None]
    if status.pictures is not None:
        shown = torch.cat([shown, target.screened(status.pictures[:1])])
    names = (printable(Path(path.name)) for path in paths)
    return Preview(
        stage=status.stage,
        done=status.done,
        total=status.total,
        measure=status.measure,
        values=list(zip(names, status.values.nan_to_num().tolist(), strict=True)),
        thumbnails=[p.permute(1, 2, 0).numpy().tobytes() for p in _as_bytes(shown, _THUMBNAIL)],
    )


def _as_bytes(pixels: torch.Tensor, side: int) -> torch.Tensor:
    return (255 * adaptive_avg_pool2d(pixels.cpu(), side)).round().byte()
