"""The denoising attacks on google/ddpm-cifar10-32, which trained on CIFAR-10's training set.

    python benchmarks/t2i_cifar.py DATA [METHOD...]

DATA holds train.parquet and test.parquet, with lossless images in Hugging Face's layout.
"""

import sys
import tempfile
from pathlib import Path

import pyarrow.parquet

from cia_cli import t2i
from cia_cli.display import t2i as display
from cia_cli.display.console import show

MODEL = "google/ddpm-cifar10-32"
EACH = 500


def unpack(table: Path, folder: Path, count: int) -> Path:
    folder.mkdir()
    images = pyarrow.parquet.read_table(table, columns=["image"])["image"][:count].to_pylist()
    for number, image in enumerate(images):
        (folder / f"{number}.png").write_bytes(image["bytes"])
    return folder


def main(data: Path, methods: list[str]) -> None:
    with tempfile.TemporaryDirectory() as name:
        members, non_members = (
            unpack(data / f"{split}.parquet", Path(name, split), EACH)
            for split in ("train", "test")
        )
        show(display.evaluation(t2i.evaluate(members, non_members, model=MODEL, methods=methods)))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:] or ["pia"])
