"""Pictures that stream give the values of pictures that are held, and are decoded by the batch."""

import copy
import errno
import hashlib
import pickle
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import cloudpickle
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from cia_cli import audit
from cia_cli.base.errors import InputError
from cia_cli.base.hashing import digest
from cia_cli.base.references import named_by_user
from cia_cli.base.settings import RuntimeOptions
from cia_cli.base.streamed import Streamed
from cia_cli.checks.copies import near_copies
from cia_cli.core.records import Records
from cia_cli.data import guards, spool
from cia_cli.data.encoders.pictures import Encoded, Pictures, Transformed
from cia_cli.data.encoders.tensors import Preprocessed
from cia_cli.data.table import Table, read_parts
from cia_cli.schema.profile import DataOptions, PictureTransform
from cia_cli.training.augmentation import possible_views
from tests.samples import png

PIXELS = np.random.default_rng(0).integers(256, size=(240, 8, 8, 3), dtype=np.uint8)
CELLS = [{"bytes": png(each), "path": None} for each in PIXELS]
TABLE = Table(pa.table({"image": CELLS, "label": np.arange(240) % 2}), "the table")
GREY = Table(pa.table({"image": [png(each[..., 0]) for each in PIXELS[:9]]}), "grey")
HOW = PictureTransform(
    input_size=(3, 6, 6),
    mean=(0.5,) * 3,
    std=(0.2,) * 3,
    crop_pct=0.9,
    interpolation="bicubic",
    crop_mode="center",
)


def with_size(picture):
    return {"pixels": np.array(picture) / 255, "width": picture.width}


def from_row(row):
    return np.frombuffer(row["image"]["bytes"][-40:], np.uint8) + row["label"] / 2


def darker(picture):
    return picture // torch.randint(2, 9, ())


@pytest.fixture
def decoded(monkeypatch):
    """Has all pictures stream, in several blocks, and lists the rows that are decoded."""
    rows, open_one = [], Encoded.open
    monkeypatch.setattr(guards, "MOST_HELD", 100)
    monkeypatch.setattr("cia_cli.base.streamed._BLOCK_BYTES", 4000)
    for reader in ("arrays", "folders"):
        monkeypatch.setattr(f"cia_cli.data.readers.{reader}.MOST_UNSPOOLED", 0)
        monkeypatch.setattr(f"cia_cli.data.readers.{reader}.BATCH_BYTES", 5000)
    monkeypatch.setattr(
        Encoded, "open", lambda self, shown=True: rows.append(self.row) or open_one(self, shown)
    )
    return rows


@pytest.fixture
def both(decoded):
    """The same records, streamed and held."""
    labels = torch.arange(240) % 2
    streamed = Records(Pictures("image")(TABLE), labels)
    decoded.clear()
    return streamed, Records(torch.from_numpy(PIXELS).permute(0, 3, 1, 2).contiguous(), labels)


@pytest.mark.parametrize(
    ("make", "table"),
    [
        (lambda: Pictures("image", 5), TABLE),
        (lambda: Pictures("image", fractions=True), GREY),
        (lambda: Transformed("image", HOW, None), GREY),
        (lambda: Preprocessed(named_by_user(f"{__name__}:with_size"), ["image"], True), GREY),
        (lambda: Preprocessed(named_by_user(f"{__name__}:from_row"), TABLE.names, False), TABLE),
    ],
)
def test_every_encoder_streams_what_it_would_hold(make, table, request):
    held = Records.unlabelled(make()(table))
    request.getfixturevalue("decoded")
    streamed = Records.unlabelled(make()(table))
    assert (type(held.stored), type(streamed.stored)) == (torch.Tensor, Streamed)
    assert (streamed.shape, streamed.nbytes) == (held.shape, held.nbytes)
    assert streamed.fingerprint == held.fingerprint
    assert np.array_equal(streamed.hashes, held.hashes)
    sent = pickle.loads(cloudpickle.dumps(streamed[[7, 2]]))
    assert torch.equal(sent.inputs, held.inputs[[7, 2]])


def test_only_the_batch_in_use_is_decoded(both, decoded):
    streamed, held = both
    rows = torch.tensor([9, 3, 200])
    chosen = replace(streamed[rows] + held[:2] + streamed[5:], name="x").batches(5)[0]
    assert (chosen.shape, len(chosen), chosen.nbytes, decoded) == ((3, 8, 8), 5, 1000, [])
    assert torch.equal(chosen.to(torch.device("cpu")).stored, held.stored[[9, 3, 200, 0, 1]])
    assert decoded == [9, 3, 200]
    assert len(cloudpickle.dumps(streamed[rows])) < len(cloudpickle.dumps(streamed)) / 20


def test_code_that_knows_nothing_of_streaming_gets_the_values(both):
    streamed, held = (each[:6] for each in both)
    for use in (
        lambda stored: stored.flatten(1).float() / 2,
        lambda stored: torch.cat([stored, stored]),
        lambda stored: torch.from_numpy(np.asarray(stored)),
        lambda stored: torch.stack(list(stored)),
        lambda stored: stored[2:4, 0] + stored[-1, 1] + stored[np.int64(1)][0],
        lambda stored: stored[torch.arange(6) > 3],
        lambda stored: stored[[]],
        copy.deepcopy,
    ):
        assert torch.equal(use(streamed.stored), use(held.stored))
    with pytest.raises(TypeError, match="clone them first"):
        streamed.stored[0] = 0


def test_hashes_are_those_of_the_content_and_are_computed_once(both, decoded):
    streamed, held = both
    content = held.stored[4].numpy().tobytes() + held.labels[4].numpy().tobytes()
    assert streamed.hashes[4] == hashlib.blake2b(content, digest_size=16).digest()
    rows = np.array([8, 1, 8])
    assert streamed[rows].fingerprint == digest(held.stored[rows], held.labels[rows])
    decoded.clear()
    assert streamed[rows].fingerprint == held[rows].fingerprint != held[rows[:2]].fingerprint
    joined = streamed[torch.tensor([3])] + streamed[5:7] + held[:1]
    assert np.array_equal(joined.hashes, held.hashes[[3, 5, 6, 0]])
    assert not decoded


def test_changed_records_do_not_keep_their_hashes():
    records = Records(torch.rand(4, 3), torch.zeros(4).long())
    before = records.hashes.copy(), records.fingerprint
    assert np.shares_memory(records[:2].to(torch.device("cpu")).hashes, records.hashes)
    assert not np.isin(replace(records, labels=records.labels + 1).hashes, before[0]).any()
    changed = records[np.arange(4)]
    changed.inputs.add_(1)
    assert not np.isin(changed.hashes, before[0]).any()
    assert changed.fingerprint != before[1]


@pytest.mark.parametrize("name", ["crop-flip", f"{__name__}:darker"])
def test_a_view_of_pictures_that_stream_streams(name, both, decoded):
    streamed, held = (possible_views(named_by_user(name), each, 4)[3](each) for each in both)
    assert len(decoded) == 1
    assert torch.equal(streamed[7:9].inputs, held[7:9].inputs)
    assert not torch.equal(held.stored, both[1].stored)


def test_encoded_pictures_are_kept_out_of_memory(decoded, monkeypatch):
    pq.write_table(TABLE.arrow, "all.parquet")
    Path("folder/a").mkdir(parents=True)
    for number, cell in enumerate(CELLS):
        Path(f"folder/a/{number:03}.png").write_bytes(cell["bytes"])
    for source in ("all.parquet", "folder"):
        mappings = set(spool._mappings)
        (table,) = read_parts(source, DataOptions())
        (mapping,) = set(spool._mappings) - mappings
        start = pa.py_buffer(mapping).address
        chunks = [chunk.field("bytes") for chunk in table.column("image").chunks]
        assert all(0 < each.buffers()[2].address - start < len(mapping) for each in chunks)
        assert pa.chunked_array(chunks).to_pylist() == [cell["bytes"] for cell in CELLS]
    assert read_parts("all.parquet", DataOptions())[0].arrow.equals(TABLE.arrow)

    def full():
        raise OSError(errno.ENOSPC, "full")

    monkeypatch.setattr(spool.tempfile, "TemporaryFile", full)
    with pytest.raises(InputError, match=r"no room.*TMPDIR"):
        read_parts("all.parquet", DataOptions())


def test_an_audit_has_the_same_figures_and_never_decodes_all_at_once(request, monkeypatch):
    pq.write_table(TABLE.arrow, "all.parquet")
    settings = {"data.source": "all.parquet", "model.name": "mlp", "runtime.batch_size": 16}
    settings |= {"federation.rounds": 1, "federation.clients": 2, "training.local_epochs": 1}
    held = audit(settings=settings, only="loss")
    request.getfixturevalue("decoded")
    sizes, whole = [], Streamed.whole
    monkeypatch.setattr(Streamed, "whole", lambda self: sizes.append(len(self)) or whole(self))
    streamed = audit(settings=settings, only="loss")
    assert streamed.attacks[0].mia == held.attacks[0].mia
    assert 0 < max(sizes) < len(TABLE)


def test_a_damaged_picture_is_named_though_it_streams(decoded):
    table = Table(pa.table({"image": [*CELLS[:50], {"bytes": b"?", "path": "odd.png"}]}), "mine")
    with pytest.raises(InputError, match=r"odd\.png in the column 'image' of mine is missing"):
        _ = Records.unlabelled(Pictures("image")(table)).hashes


@pytest.mark.parametrize("copied", [0, 20])
def test_near_copies_of_large_pictures_are_found(copied):
    generator = torch.Generator().manual_seed(0)
    pictures = torch.randint(250, (200, 3, 70, 70), generator=generator, dtype=torch.uint8)
    noise = torch.randint(5, (copied, 3, 70, 70), generator=generator, dtype=torch.uint8)
    pictures[100 : 100 + copied] = pictures[:copied] + noise
    rows = np.arange(200)
    dataset = SimpleNamespace(
        records=Records.unlabelled(pictures), content_rank=rows, in_content_order=np.sort
    )
    case = SimpleNamespace(
        dataset=dataset,
        truth=SimpleNamespace(member=rows < 100),
        rows=lambda *roles, member: rows[100:],
        is_attached=True,
    )
    found = [(each.status, each.cause[:9]) for each in near_copies(SimpleNamespace(case=case))]
    assert found == [("failed", "20 of 100")] * bool(copied)


def test_data_has_to_fit_the_budget():
    guards.require_bytes(10**8, "The data")
    assert guards.is_held(10**7)
    with guards.within_budget(RuntimeOptions(device="cpu", memory_gb=0.01)):
        assert not guards.is_held(10**7)
        with pytest.raises(InputError, match=r"runtime\.memory_gb leaves only"):
            guards.require_bytes(10**8, "The data")
        with pytest.raises(InputError, match=r"runtime\.memory_gb leaves only"):
            guards.require_memory(10**8, "The data", "")
