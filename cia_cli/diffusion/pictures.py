"""Finds the pictures that a user names, and checks every one before any model loads."""

from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

from cia_cli.base.errors import InputError, listed
from cia_cli.base.files import runs_root
from cia_cli.base.hashing import digest
from cia_cli.base.progress import Listener, Note, track
from cia_cli.data.images import read_image
from cia_cli.diffusion.captions import METADATA, SUFFIXES, captions_of, tidy

_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".tif", ".tiff"}
_NAMED_IN_A_NOTE, _MOST_CAPTIONS = 3, 8


@dataclass(frozen=True)
class Picture:
    path: Path
    digest: str
    """Of the decoded pixels, so that it outlives a new name or a lossless conversion."""
    size: tuple[int, int]
    caption: str | None
    other_captions: tuple[str, ...] = ()
    unturned_digest: str | None = None
    """Of the pixels as they are stored, where an EXIF tag turns them."""
    turned: bool = True

    @property
    def orientations(self) -> list["Picture"]:
        """Many trainers ignore the EXIF tag."""
        if self.unturned_digest is None:
            return [self]
        return [self, replace(self, digest=self.unturned_digest, turned=False)]

    @property
    def ways(self) -> list["Picture"]:
        """Each way in which a trainer may have read it."""
        captions = (self.caption, *self.other_captions)
        return [replace(each, caption=words) for each in self.orientations for words in captions]

    def has_own_caption(self, trigger_words: str) -> bool:
        return self.caption not in (None, trigger_words)

    def pixels(self, side: int) -> torch.Tensor:
        """The centre square, as training scripts take it: 3 x side x side, from 0 to 1."""
        image = read_image(self.path, self.turned)
        square = ImageOps.fit(image, (side, side), Image.Resampling.LANCZOS)
        return torch.from_numpy(np.array(square)).permute(2, 0, 1) / 255


def find_pictures(
    paths: Iterable[str | Path], progress: Listener, caption: str | None = None
) -> list[Picture]:
    """The pictures in files and folders. `caption` replaces any that they have."""
    found: dict[Path, Path] = {}
    for path in map(Path, paths):
        files = _pictures_in(path, progress) if path.is_dir() else [path]
        found |= dict.fromkeys(files, path if path.is_dir() else path.parent)
    if not found:
        raise InputError("No picture is named.", "Give at least one file or folder.")
    tables, pictures = dict[Path, dict[str, str]](), []
    for file, top in track(found.items(), "Reading pictures", len(found), progress):
        image, stored = read_image(file), read_image(file, turned=False)
        own, unturned = (digest(each.size, each.tobytes()) for each in (image, stored))
        lines = captions_of(file, top, tables) if caption is None else (tidy(caption),)
        if len(lines) > _MOST_CAPTIONS:
            progress(Note(f"Taking the first {_MOST_CAPTIONS} captions of {printable(file)}."))
        first, others = next(iter(lines), None), lines[1:_MOST_CAPTIONS]
        other_digest = None if unturned == own else unturned
        pictures.append(Picture(file, own, image.size, first, others, other_digest))
    return pictures


def distinct(pictures: Sequence[Picture], progress: Listener) -> list[Picture]:
    """One of each picture, in an order that does not depend on their names.

    A copy is no second piece of evidence: it would narrow intervals and lower p-values.
    """
    first: dict[str, Picture] = {}
    copies = [p.path for p in pictures if first.setdefault(p.digest, p) is not p]
    if copies:
        progress(Note(f"Counting copies of a picture once: {some(copies)}."))
    return [first[key] for key in sorted(first)]


def among(pictures: Sequence[Picture], digests: Container[str]) -> list[Path]:
    return [p.path for p in pictures if any(each.digest in digests for each in p.orientations)]


def labelled_pictures(
    members: str | Path | None, non_members: str | Path, progress: Listener
) -> tuple[list[Picture], list[Picture]]:
    inside, outside = (
        [] if folder is None else distinct(find_pictures([folder], progress), progress)
        for folder in (members, non_members)
    )
    known = {picture.digest: picture for picture in inside}
    for picture in outside:
        if twin := known.get(picture.digest):
            raise InputError(
                f"The member {twin.path} and the non-member {picture.path} are the same picture.",
                "Remove the one that is wrongly labelled.",
            )
    return inside, outside


def printable(path: str | Path) -> str:
    """A name that is not valid UTF-8 cannot go into JSON as it is."""
    return bytes(Path(path)).decode(errors="backslashreplace")


def from_anywhere(name: str | None) -> str | None:
    """A path made absolute. A hub id stays as it is."""
    return printable(Path(name).absolute()) if name and Path(name).exists() else name


def some(paths: Sequence[Path]) -> str:
    return listed([printable(path) for path in paths], _NAMED_IN_A_NOTE)


def _pictures_in(folder: Path, progress: Listener) -> list[Path]:
    files = list(_files_under(folder))
    pictures = [file for file in files if file.suffix.lower() in _SUFFIXES]
    known = {*_SUFFIXES, *SUFFIXES}
    stray = [file for file in files if file.suffix.lower() not in known and file.name != METADATA]
    if stray:
        progress(Note(f"Skipping what is not JPEG, PNG, WebP or TIFF: {some(stray)}."))
    if not pictures:
        remedy = "Put JPEG, PNG, WebP or TIFF files in it."
        raise InputError(f"The folder {folder} holds no pictures.", remedy)
    return pictures


def _files_under(folder: Path) -> Iterator[Path]:
    for entry in sorted(folder.iterdir()):
        if entry.name.startswith("."):
            continue
        if not entry.is_dir():
            yield entry
        # The runs folder holds contact sheets, and a linked folder may hold its own parent.
        elif not entry.is_symlink() and entry.resolve() != runs_root().resolve():
            yield from _files_under(entry)
