"""`storage.cache_gb`. A run remembers it, or the next command would evict what it had room for."""

from pathlib import Path

from cia_cli.base.files import is_writable, write_atomically
from cia_cli.schema.manifest import Manifest
from cia_cli.schema.profile import Profile, StorageOptions

_FILE = "storage.json"


def cache_gb_of(run: Path, manifest: Manifest) -> float:
    """The limit that was given last."""
    try:
        return StorageOptions.model_validate_json((run / _FILE).read_bytes()).cache_gb
    except (OSError, ValueError):
        of_table = manifest.recording.predictions if manifest.recording else None
        made_with = manifest.simulation.profile if manifest.simulation else of_table
        return (made_with or Profile()).storage.cache_gb


def remember_cache_gb(run: Path, manifest: Manifest, cache_gb: float) -> None:
    if cache_gb != cache_gb_of(run, manifest) and is_writable(run):
        write_atomically(run / _FILE, f'{{"cache_gb": {cache_gb}}}'.encode())
