"""Keeps a cache's folder within its limit. What saves the least time for its size goes first."""

import math
import os
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import safetensors

from cia_cli.base.files import UNFINISHED_PREFIX

SECONDS = "seconds"
"""The key, in an entry's metadata, of the time that it took to make."""
USUAL_SECONDS = 1.0
_ENTRY = re.compile(r"[0-9a-f]{64}\.safetensors")
_HOUR = 3600
# A command fills this share of the free room unseen, and leaves the rest to any that run beside it.
_UNSEEN = 1 / 16


@dataclass
class Room:
    folder: Path
    limit: float
    """In bytes."""
    _unseen: float = 0

    def admits(self, size: int, seconds: float) -> bool:
        """Whether a new entry may be written. Entries that are worth less make way for it."""
        return size <= self.limit and (size <= self._unseen or self.trim(size, seconds / size))

    def count(self, size: int) -> None:
        """For an entry that was written. Another command may have taken the same room meanwhile."""
        self._unseen -= size
        if self._unseen < 0:
            self.trim()

    def trim(self, incoming: int = 0, worth: float = math.inf) -> bool:
        """Removes entries below that `worth`, if the rest and `incoming` bytes can then fit."""
        files = self._files()
        excess = sum(each.st_size for each in files.values()) + incoming - self.limit
        if excess > 0:
            worths = {path: _worth(path, status) for path, status in files.items()}
            lesser = sorted((p for p in files if worths[p] < worth), key=worths.__getitem__)
            if not incoming or sum(files[path].st_size for path in lesser) >= excess:
                for path in lesser:
                    if excess > 0 and _removed(path):
                        excess -= files[path].st_size
        self._unseen = max(-excess, 0) * _UNSEEN
        return excess <= 0

    def _files(self) -> dict[Path, os.stat_result]:
        """The entries. What a killed command left half written is removed on the way."""
        files = {}
        for path in self.folder.glob("*"):
            with suppress(OSError):  # Another command may have removed it.
                if _ENTRY.fullmatch(path.name):
                    files[path] = path.stat()
                elif path.name.startswith(UNFINISHED_PREFIX) and _idle(path.stat()) > _HOUR:
                    path.unlink()
        return files


def _worth(path: Path, status: os.stat_result) -> float:
    """The seconds that a byte of it saves. That fades while the entry is not used."""
    try:
        # For torch it is opened twice, and another command may remove it in between.
        with safetensors.safe_open(path, "np") as file:
            said, names = (file.metadata() or {}).get(SECONDS), file.keys()
        # Runs of earlier releases keep here what an attack observed during their training.
        if said is None and "rounds" in names:
            return math.inf
        return float(said or USUAL_SECONDS) / status.st_size / (1 + _idle(status) / _HOUR)
    except OSError:
        # If it is still there, it is someone else's, and may be such an observation.
        return math.inf if path.exists() else 0
    except (ValueError, safetensors.SafetensorError):
        return 0


def _idle(status: os.stat_result) -> float:
    return max(time.time() - status.st_mtime, 0)


def _removed(path: Path) -> bool:
    try:
        path.unlink(missing_ok=True)
    except OSError:
        return False
    return True
