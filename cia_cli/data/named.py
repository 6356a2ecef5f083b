"""Data sets by name: scikit-learn's digits, and those that torchvision downloads."""

import os
import sys
from contextlib import redirect_stdout
from http.client import HTTPException
from pathlib import Path

import torch

from cia_cli.data.dataset import Dataset
from cia_cli.data.records import Records
from cia_cli.errors import InputError

_TORCHVISION = {
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
    "mnist": "MNIST",
    "fashion-mnist": "FashionMNIST",
}
NAMES = ("digits", *_TORCHVISION)


def canonical_name(source: str) -> str | None:
    """The name that `source` spells, if any: CIFAR-10 is cifar10."""

    def plain(name: str) -> str:
        return name.lower().replace("-", "").replace("_", "")

    return next((name for name in NAMES if plain(name) == plain(source)), None)


def load_named(name: str) -> Dataset:
    return _digits() if name == "digits" else _download(name)


def _digits() -> Dataset:
    from sklearn.datasets import load_digits

    digits = load_digits()
    pixels = torch.from_numpy(digits.images * 255 / 16).round().to(torch.uint8).unsqueeze(1)
    records = Records(pixels, torch.from_numpy(digits.target).long())
    return Dataset(records, tuple(map(str, digits.target_names)), len(records))


def _download(name: str) -> Dataset:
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
    return Dataset(Records(pixels.contiguous(), labels), tuple(train.classes), len(train))
