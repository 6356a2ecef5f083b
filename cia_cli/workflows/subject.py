"""What was audited, by names and SHA-256 digests that the user can check."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

from pydantic import TypeAdapter

from cia_cli.base.errors import refusing
from cia_cli.base.files import user_path, write_atomically
from cia_cli.base.references import is_reference
from cia_cli.data.named import locate
from cia_cli.schema.documents.signing import Digest, Subject
from cia_cli.sources.estimator_case import EstimatorCase
from cia_cli.sources.run_case import RunCase

_HANDED_OVER = "handed-over.json"
_DIGESTS = TypeAdapter(list[Digest])


def remember_weights(case: RunCase, weights: str | Path) -> None:
    """The run has its own copy of them, so only the first audit sees the user's files."""
    path = user_path(weights)
    files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    digests = [_of_path("weights", each) for each in files or [path]]
    write_atomically(case.run.folder / _HANDED_OVER, _DIGESTS.dump_json(digests))


def subject_of(case: RunCase) -> Subject:
    recording = case.run.manifest.recording
    name = case.architecture.name if "weights" in case.offers else ""
    # The last part of a path would not say whose model on the hub it is.
    if is_reference(name) or Path(name.partition(":")[2]).is_absolute():
        name = Path(name).name
    origin = f"recorded from {recording.source}" if recording else "trained by cia in a simulation"
    return Subject(
        model=f"{name}, {origin}" if name or not recording else recording.source,
        digests=[*_of_model(case), *_of_records(case)],
        group_column=None if case.dataset.groups is None else case.dataset.group_column or "",
    )


def _of_model(case: RunCase) -> Iterator[Digest]:
    if isinstance(case, EstimatorCase):
        stored = case.facts.outputs
        yield Digest(role="outputs", name=stored.path, sha256=stored.sha256, of="stored")
    elif (remembered := case.run.folder / _HANDED_OVER).exists():
        with refusing(f"{remembered} is damaged", "Audit the weights again.", ValueError):
            handed_over = _DIGESTS.validate_json(remembered.read_bytes())
        yield from handed_over
    elif "weights" in case.offers:
        result = case.run.markers[-1].result
        for role, file in (("weights", result), ("frozen weights", result.base)):
            if file:
                yield Digest(role=role, name=file.path, sha256=file.sha256, of="stored")


def _of_records(case: RunCase) -> Iterator[Digest]:
    records = case.profile.records
    if isinstance(case, EstimatorCase):
        if digest := case.facts.records:
            yield Digest(role="records", name="given in Python", sha256=digest, of="records")
        return
    sources = {"members": records.members, "non-members": records.non_members}
    if "weights" not in case.offers:
        sources = {"predictions": records.members}
    elif not records.members:
        data = case.profile.data
        both = {"members": data.source, "non-members": data.non_members}
        sources = both if data.non_members else {"data": data.source}
    size = case.dataset.train_size
    parts = {"members": slice(size), "non-members": slice(size, None)}
    for role, source in sources.items():
        path = Path(found := locate(source or ""))
        if path.is_absolute() and not is_reference(found):
            yield _of_path(role, path)
        else:
            digest = case.dataset.records[parts.get(role, slice(None))].fingerprint
            yield Digest(role=role, name=path.name, sha256=digest, of="records")


def _of_path(role: str, path: Path) -> Digest:
    if not path.is_dir():
        return Digest(role=role, name=path.name, sha256=_sha256(path), of="file")
    names = (os.fsencode(each.relative_to(path).as_posix()) for each in path.rglob("*"))
    listing = hashlib.sha256()
    for name in sorted(names):
        if (file := path / os.fsdecode(name)).is_file():
            listing.update(b"%b  ./%b\0" % (_sha256(file).encode(), name))
    return Digest(role=role, name=path.name, sha256=listing.hexdigest(), of="folder")


def _sha256(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()
