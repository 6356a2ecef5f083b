"""Keeps a recording within its disk budget. The oldest updates go first, then the oldest rounds."""

import shutil

from cia_cli.runs.manifest import MARKER, round_folder, write_json
from cia_cli.runs.writer import RunWriter
from cia_cli.schema.manifest import RoundMarker


def stored_bytes(writer: RunWriter) -> int:
    return sum({f.path: f.size for marker in writer.markers for f in marker.files()}.values())


def shrink(writer: RunWriter, limit: int) -> None:
    """The latest round's models stay. Markers change first, so a crash leaves a sound run."""
    excess = stored_bytes(writer) - limit
    for place, marker in enumerate(writer.markers):
        if excess > 0 and (files := [update.file for update in marker.updates if update.file]):
            bare = tuple(update.model_copy(update={"file": None}) for update in marker.updates)
            rewrite(writer, place, updates=bare)
            for file in files:
                (writer.folder / file.path).unlink()
                excess -= file.size
    while len(writer.markers) > 1 and stored_bytes(writer) > limit:
        rewrite(writer, 1, previous=0)
        _remove(writer, writer.markers.pop(0))


def rewrite(writer: RunWriter, place: int, **changes: object) -> None:
    marker = writer.markers[place].model_copy(update=changes)
    write_json(writer.folder / round_folder(marker.number) / MARKER, marker)
    writer.markers[place] = marker


def _remove(writer: RunWriter, marker: RoundMarker) -> None:
    """Its result may be the next round's start, and then outlives it by one removal."""
    (writer.folder / round_folder(marker.number) / MARKER).unlink()
    for file in {*marker.files()} - {file for later in writer.markers for file in later.files()}:
        path = writer.folder / file.path
        path.unlink()
        if not any(path.parent.iterdir()):
            shutil.rmtree(path.parent)
