"""`--save`: recovered records beside the originals. They are private data."""

import io
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torchvision.transforms.functional import to_pil_image
from torchvision.utils import make_grid

from cia_cli.base.arrays import Ints
from cia_cli.base.files import as_csv, make_private_folder, write_atomically
from cia_cli.data.encoders.features import Category, Date, Features
from cia_cli.kinds.reconstruction import Reconstructed, likeness_of
from cia_cli.kinds.recovery.attribute import AttributeSearch
from cia_cli.schema.specs import ViewName
from cia_cli.sources.run_case import RunCase

_ACROSS, _MOST_SHOWN, _SMALLEST_SIDE = 16, 256, 64


def attribute_sheet(folder: Path, search: AttributeSearch, guesses: dict[ViewName, Ints]) -> str:
    rows, names = search.evaluated, np.array(search.variants.names, dtype=object)
    values = search.variants.true[rows], search.baseline_guesses, *guesses.values()
    columns = rows, search.case.truth.member[rows].astype(int), *(names[each] for each in values)
    lines = sorted(zip(*(each.tolist() for each in columns), strict=True))
    content = as_csv([["record", "member", "true", "baseline", *guesses], *lines])
    return _written(folder / "attribute.csv", content)


def reconstruction_sheet(folder: Path, case: RunCase, found: Reconstructed) -> str:
    """The best first: each original above its guess."""
    likeness, rows = likeness_of(case), found.update.rows
    values, places = likeness.paired(records := case.dataset.records[rows], found.guesses)
    true, order = records.inputs, np.argsort(-values, kind="stable")
    # A record with no guess gets the blank at the end.
    guessed = torch.cat([found.guesses, torch.zeros_like(true[:1])])[places]
    if true.ndim == 4:
        best = order[:_MOST_SHOWN]
        grid = _grid(true[best], guessed[best], likeness.range)
        return _written(folder / "reconstruction.png", grid)
    encoder = case.dataset.encoding.inputs
    features = encoder if isinstance(encoder, Features) else None
    names = [p.column for p in features.parts] if features else range(true[0].numel())
    lines: list[list[object]] = [["record", "is", "likeness", *names]]
    for n in order:
        lines.append([rows[n], "original", None, *_cells(true[n], features)])
        if places[n] >= 0:
            lines.append([rows[n], "guess", round(values[n], 3), *_cells(guessed[n], features)])
    return _written(folder / "reconstruction.csv", as_csv(lines))


def _grid(true: torch.Tensor, guessed: torch.Tensor, limits: tuple[float, float]) -> bytes:
    across, rows = min(_ACROSS, len(true)), []
    for pair in zip(true.split(across), guessed.split(across), strict=True):
        for some in pair:
            blanks = some.new_full((across - len(some), *some.shape[1:]), limits[1])
            rows.append(torch.cat([some, blanks]))
    pictures = torch.cat(rows)
    pictures = pictures[:, : 3 if pictures.shape[1] >= 3 else 1]
    zoom = -(-_SMALLEST_SIDE // pictures.shape[-1])
    pictures = pictures.repeat_interleave(zoom, dim=2).repeat_interleave(zoom, dim=3)
    grid = make_grid(pictures, across, normalize=True, value_range=limits, pad_value=1)
    to_pil_image(grid).save(content := io.BytesIO(), "png")
    return content.getvalue()


def _cells(row: torch.Tensor, features: Features | None) -> Iterator[object]:
    """In the columns' own units, where those are known. A date is in seconds since 1970."""
    if features is None:
        yield from (float(f"{value:.5g}") for value in row.flatten().tolist())
        return
    for part, place in zip(features.parts, features.places, strict=True):
        entries = row[place]
        if isinstance(part, Category):
            yield part.values[int(entries.argmax())] if entries.sum() > 0.5 else None
            continue
        number = part.moment if isinstance(part, Date) else part
        is_gap = number.has_gaps and entries[1] > 0.5
        yield None if is_gap else float(f"{float(entries[0]) * number.spread + number.mean:.6g}")


def _written(path: Path, content: bytes) -> str:
    make_private_folder(path.parent)
    write_atomically(path, content)
    return str(path)
