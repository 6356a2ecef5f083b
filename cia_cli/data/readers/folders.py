"""Folders of pictures, with a folder for each class or one of masks."""

from pathlib import Path

import pyarrow as pa

from cia_cli.base.errors import InputError
from cia_cli.data.guards import require_rows
from cia_cli.data.spool import BATCH_BYTES, MOST_UNSPOOLED, spooled

_DEEPEST = 6
_SUFFIXES = {".jpg", ".jpeg", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".ppm", ".pgm"}


def read_pictures(folder: Path) -> pa.Table:
    """CLASS/picture, or CLIENT/CLASS/picture, which also gives the column `client`."""
    # Unlike rglob, these follow links to folders, as torchvision does.
    paths = (path for depth in range(_DEEPEST) for path in folder.glob("*/" * depth + "*"))
    found = (path.relative_to(folder) for path in paths if path.is_file())
    files = sorted(path for path in found if _is_picture(path))
    depths = {len(path.parts) for path in files}
    if depths not in ({2}, {3}):
        raise InputError(
            f"The folder {folder} has no train.parquet, and "
            + ("its pictures are not all in folders of classes." if files else "no pictures."),
            "Lay it out as CLASS/picture.png or CLIENT/CLASS/picture.png, if you like under "
            "train/ and test/. Or give train and test files in Parquet, CSV or .npz.",
        )
    require_rows(len(files), folder)
    if {path.parts[0] for path in files} == {"images", "masks"}:
        return _with_masks(folder, files)
    pictures = _column(folder, files)
    clients = {"client": [path.parts[0] for path in files]} if depths == {3} else {}
    return pa.table({"image": pictures, "label": [path.parent.name for path in files], **clients})


def _with_masks(folder: Path, files: list[Path]) -> pa.Table:
    """A mask has its picture's name, with any extension, and perhaps _mask at the end."""

    def by_name(part: str) -> dict[str, Path]:
        inside = (path for path in files if path.parts[0] == part)
        return {str(p.relative_to(part).with_suffix("")).removesuffix("_mask"): p for p in inside}

    pictures, masks = by_name("images"), by_name("masks")
    for name in sorted(pictures.keys() ^ masks.keys())[:1]:
        lacking = "mask" if name in pictures else "picture"
        raise InputError(
            f"{folder / (pictures | masks)[name]} has no {lacking}.",
            "Give each picture in images/ a file of the same name in masks/.",
        )
    pairs = {"image": list(pictures.values()), "label": [masks[name] for name in pictures]}
    return pa.table({name: _column(folder, paths) for name, paths in pairs.items()})


def _column(folder: Path, files: list[Path]) -> pa.ChunkedArray:
    size = sum((folder / path).stat().st_size for path in files)
    if size <= MOST_UNSPOOLED:
        return pa.chunked_array([_read(folder, files)])
    step = max(BATCH_BYTES * len(files) // size, 1)
    parts = (_read(folder, files[start : start + step]) for start in range(0, len(files), step))
    return spooled((pa.record_batch({"image": part}) for part in parts), ["image"], folder)["image"]


def _read(folder: Path, files: list[Path]) -> pa.Array:
    return pa.array(
        ({"bytes": (folder / path).read_bytes(), "path": ascii(str(path))[1:-1]} for path in files),
        pa.struct({"bytes": pa.large_binary(), "path": pa.string()}),
    )


def _is_picture(path: Path) -> bool:
    hidden = any(part.startswith(".") or part == "__MACOSX" for part in path.parts)
    return path.suffix.lower() in _SUFFIXES and not hidden
