"""torchvision's own loaders, fetching small files in the publishers' formats over loopback."""

import gzip
import hashlib
import io
import pickle
import struct
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
from torchvision import datasets

from cia_cli.data.sources import load_dataset
from cia_cli.schema.profile import DataOptions, Profile
from cia_cli.tasks.plain import Classification

RNG = np.random.default_rng(0)


@pytest.fixture
def publisher(tmp_path, monkeypatch):
    """The address at which the files in `tmp_path` are served."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


def md5(content):
    return hashlib.md5(content).hexdigest()


@pytest.mark.parametrize(
    ("name", "loader"), [("MNIST", datasets.MNIST), ("Fashion-MNIST", datasets.FashionMNIST)]
)
def test_mnist_formats(name, loader, publisher, tmp_path, monkeypatch):
    pixels = RNG.integers(256, size=(5, 28, 28), dtype=np.uint8)
    files = {}
    for part, rows in (("train", [0, 1, 2]), ("t10k", [3, 4])):
        header = struct.pack(">4i", 2051, len(rows), 28, 28)
        files[f"{part}-images-idx3-ubyte.gz"] = gzip.compress(header + pixels[rows].tobytes())
        labels = struct.pack(">2i", 2049, len(rows)) + bytes(rows)
        files[f"{part}-labels-idx1-ubyte.gz"] = gzip.compress(labels)
    for file, content in files.items():
        (tmp_path / file).write_bytes(content)
    monkeypatch.setattr(loader, "mirrors", [publisher])
    monkeypatch.setattr(
        loader, "resources", [(file, md5(content)) for file, content in files.items()]
    )

    dataset = load_dataset(Profile(data=DataOptions(source=name)), Classification())
    np.testing.assert_array_equal(dataset.records.stored, pixels[:, None])
    assert dataset.records.labels.tolist() == [0, 1, 2, 3, 4]
    assert (dataset.train_size, len(dataset.classes)) == (3, 10)


@pytest.mark.parametrize(
    ("name", "loader", "key"),
    [("CIFAR-10", datasets.CIFAR10, "labels"), ("cifar100", datasets.CIFAR100, "fine_labels")],
)
def test_cifar_formats(name, loader, key, publisher, tmp_path, monkeypatch):
    pixels = RNG.integers(256, size=(5, 3, 32, 32), dtype=np.uint8)
    files = {
        "train": pickle.dumps({"data": pixels[:3].reshape(3, -1), key: [0, 1, 1]}),
        "test": pickle.dumps({"data": pixels[3:].reshape(2, -1), key: [1, 0]}),
        "meta": pickle.dumps({loader.meta["key"]: ["cat", "dog"]}),
    }
    archive = tmp_path / "published.tar.gz"
    with tarfile.open(archive, "w:gz") as tar:
        for file, content in files.items():
            entry = tarfile.TarInfo(f"{loader.base_folder}/{file}")
            entry.size = len(content)
            tar.addfile(entry, io.BytesIO(content))
    monkeypatch.setattr(loader, "url", publisher + archive.name)
    monkeypatch.setattr(loader, "tgz_md5", md5(archive.read_bytes()))
    monkeypatch.setattr(loader, "train_list", [["train", md5(files["train"])]])
    monkeypatch.setattr(loader, "test_list", [["test", md5(files["test"])]])
    monkeypatch.setattr(
        loader, "meta", loader.meta | {"filename": "meta", "md5": md5(files["meta"])}
    )

    dataset = load_dataset(Profile(data=DataOptions(source=name)), Classification())
    np.testing.assert_array_equal(dataset.records.stored, pixels)
    assert dataset.records.labels.tolist() == [0, 1, 1, 1, 0]
    assert (dataset.train_size, dataset.classes) == (3, ("cat", "dog"))


def test_failed_download_says_how_to_give_a_local_path(cia, publisher, monkeypatch):
    monkeypatch.setattr(datasets.CIFAR10, "url", publisher + "absent.tar.gz")
    message = cia.refusal("fl", "train", "--profile", "cifar10", "--json")
    assert "Could not download cifar10" in message
    assert "--data PATH" in message
