"""Data sets by name: scikit-learn's digits, and those that torchvision downloads."""

import os
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from http.client import HTTPException
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from PIL import Image

from cia_cli.base.errors import InputError
from cia_cli.core.records import Records
from cia_cli.core.task import Task
from cia_cli.data.dataset import Dataset
from cia_cli.data.encoders.pictures import Pictures
from cia_cli.data.encoders.tensors import Preprocessed
from cia_cli.data.encoding import Encoding
from cia_cli.data.labels import Labels
from cia_cli.data.properties import property_flags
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


def canonical_name(source: str) -> str | None:
    """The name that `source` spells, if any: CIFAR-10 is cifar10."""

    def plain(name: str) -> str:
        return name.lower().replace("-", "").replace("_", "")

    return next((name for name in NAMES if plain(name) == plain(source)), None)


def load_named(name: str, options: DataOptions, task: Task) -> Dataset:
    dataset = Dataset(*(_digits() if name == "digits" else _download(name)), task=task)
    classes = Labels("label", dataset.classes)
    pixels, labels = dataset.records.stored, dataset.records.labels
    if options.property:
        table = Table(_looks(dataset.records), f"The data set {name}")
        dataset = replace(dataset, has_property=property_flags(table, options.property))
    if not options.preprocess:
        inputs = Pictures("image", grey=pixels.shape[1] == 1)
        return replace(dataset, encoding=Encoding(("image",), inputs, classes))
    function = Preprocessed(options.preprocess, ("image",), alone=True)
    pictures = [
        as_png(Image.fromarray(each.permute(1, 2, 0).squeeze(2).numpy())) for each in pixels
    ]
    made = function(Table(pa.table({"image": pictures}), name))
    return replace(
        dataset,
        records=replace(Records.unlabelled(made), labels=labels),
        encoding=Encoding(("image",), function, classes),
    )


def _looks(records: Records) -> pa.Table:
    """Two properties. Each marks the top third of every class, so that it follows no label."""
    ink = records.stored.sum(dim=1).numpy().astype(np.float32)
    rows, columns = (np.arange(side) - (side - 1) / 2 for side in ink.shape[1:])
    total = ink.sum(axis=(1, 2))
    measures = {
        "bold": total,
        "slanted": -np.einsum("nrc,r,c->n", ink, rows, columns) / (total + 1),
    }
    labels, looks = records.labels.numpy(), {}
    for name, values in measures.items():
        limits = np.array(
            [np.quantile(values[labels == c], 2 / 3) for c in range(labels.max() + 1)]
        )
        looks[name] = values > limits[labels]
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
