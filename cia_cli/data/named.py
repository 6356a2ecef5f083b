"""Data sets by name: scikit-learn's digits, made-up text, and those that torchvision downloads."""

import os
import random
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from http.client import HTTPException
from itertools import accumulate, product
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from PIL import Image

from cia_cli.base.errors import InputError, unknown_name
from cia_cli.base.files import user_path
from cia_cli.base.references import is_reference
from cia_cli.core.records import Records
from cia_cli.core.task import Task
from cia_cli.data.dataset import Dataset
from cia_cli.data.encoders.pictures import Pictures
from cia_cli.data.encoders.tensors import Preprocessed
from cia_cli.data.encoding import Encoder, Encoding, property_flags
from cia_cli.data.labels import Labels
from cia_cli.data.readers.arrays import as_png
from cia_cli.data.table import Table
from cia_cli.schema.profile import DataOptions

_TORCHVISION = {
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
    "mnist": "MNIST",
    "fashion-mnist": "FashionMNIST",
}
GENERATED = "generated-text"
NAMES = ("digits", GENERATED, *_TORCHVISION)
_MESSAGES, _WORDS, _CUES = 4000, 3000, 12
_SHORTEST, _LONGEST = 4, 16


def canonical_name(source: str) -> str | None:
    """The name that `source` spells, if any: CIFAR-10 is cifar10."""

    def plain(name: str) -> str:
        return name.lower().replace("-", "").replace("_", "")

    return next((name for name in NAMES if plain(name) == plain(source)), None)


def locate(source: str) -> str:
    """A data set's name, a reference, or a path that holds from any working directory."""
    if name := canonical_name(source):
        return name
    if is_reference(source):
        return source
    path = user_path(source)
    if not source or not path.exists():
        error = unknown_name("data set", source, NAMES, "Or give a path.")
        raise InputError(f"'{source}' is neither a file nor the name of a data set.", error.remedy)
    return str(path.resolve())


def load_named(name: str, options: DataOptions, task: Task) -> Dataset:
    records, classes, train_size = _digits() if name == "digits" else _download(name)
    flags = None
    if options.property:
        flags = property_flags(Table(_looks(records), f"The data set {name}"), options.property)
    inputs: Encoder = Pictures("image", grey=records.stored.shape[1] == 1)
    if options.preprocess:
        inputs = Preprocessed(options.preprocess, ("image",), alone=True)
        arrays = (each.permute(1, 2, 0).squeeze(2).numpy() for each in records.stored)
        table = Table(pa.table({"image": [as_png(Image.fromarray(a)) for a in arrays]}), name)
        records = replace(Records.unlabelled(inputs(table)), labels=records.labels)
    encoding = Encoding(("image",), inputs, Labels("label", classes))
    return Dataset(records, classes, train_size, has_property=flags, encoding=encoding, task=task)


def _looks(records: Records) -> pa.Table:
    """Two properties. Each marks the top third of every class, so that it follows no label."""
    ink = records.stored.sum(dim=1).numpy().astype(np.float32)
    rows, columns = (np.arange(side) - (side - 1) / 2 for side in ink.shape[1:])
    total = ink.sum(axis=(1, 2))
    slant = -np.einsum("nrc,r,c->n", ink, rows, columns) / (total + 1)
    labels, looks = records.labels.numpy(), {}
    for name, values in (("bold", total), ("slanted", slant)):
        limits = [np.quantile(values[labels == c], 2 / 3) for c in range(labels.max() + 1)]
        looks[name] = values > np.array(limits)[labels]
    return pa.table(looks)


def _digits() -> tuple[Records, tuple[str, ...], int]:
    from sklearn.datasets import load_digits

    digits = load_digits()
    pixels = torch.from_numpy(digits.images * 255 / 16).round().to(torch.uint8).unsqueeze(1)
    records = Records(pixels, torch.from_numpy(digits.target).long())
    return records, tuple(map(str, digits.target_names)), len(records)


def _download(name: str) -> tuple[Records, tuple[str, ...], int]:
    from torchvision import datasets

    folder = Path(os.environ.get("CIA_DATA") or Path.home() / ".cache" / "cia" / "data")
    loader = getattr(datasets, _TORCHVISION[name])
    try:
        with redirect_stdout(sys.stderr):
            train, test = (loader(folder, train=part, download=True) for part in (True, False))
    except (OSError, RuntimeError, HTTPException) as error:
        raise InputError(
            f"Could not download {name} into {folder}: {' '.join(str(error).split())}",
            "Give a local copy with --data PATH (a Parquet file, or a folder with train.parquet "
            "and test.parquet), or set CIA_DATA to a folder that holds torchvision's download. "
            "If a download was cut short, delete it from that folder.",
        ) from error
    pixels = torch.cat([torch.as_tensor(part.data) for part in (train, test)])
    pixels = pixels.unsqueeze(1) if pixels.ndim == 3 else pixels.permute(0, 3, 1, 2)
    labels = torch.cat([torch.as_tensor(part.targets) for part in (train, test)])
    return Records(pixels.contiguous(), labels), tuple(train.classes), len(train)


def generated_text() -> pa.Table:
    """Made-up messages in a made-up language, for trying the attacks on text.

    Words follow Zipf's law. Some show the label, and others a topic that is unrelated to it.
    """
    # Python keeps the stream of `random()` from version to version, so stored runs find their data.
    rng = random.Random(0)
    syllables = ["".join(pair) for pair in product("bdfgklmnprstvz", "aeiou")]
    words = sorted(map("".join, product(syllables, repeat=2)), key=lambda _: rng.random())
    cues = [words[_WORDS + _CUES * n : _WORDS + _CUES * (n + 1)] for n in range(3)]
    weights = list(accumulate(1 / rank for rank in range(1, _WORDS + 1)))
    rows = []
    for _ in range(_MESSAGES):
        label, medical = int(rng.random() < 0.5), rng.random() < 0.3
        length = _SHORTEST + int(rng.random() * (_LONGEST - _SHORTEST))
        text = rng.choices(words[:_WORDS], cum_weights=weights, k=length)
        text += rng.choices(cues[label], k=2) + rng.choices(cues[2], k=medical)
        text.sort(key=lambda _: rng.random())
        rows.append({"text": " ".join(text), "label": label, "medical": medical})
    return pa.Table.from_pylist(rows)
