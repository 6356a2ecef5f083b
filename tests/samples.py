"""Small data sets and settings that tests train on."""

import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image
from torch import nn

from cia_cli.base.runtime import Runtime
from cia_cli.core.records import Records
from cia_cli.data.sources import load_dataset
from cia_cli.models.networks import NETWORKS
from cia_cli.schema.profile import load_profile
from cia_cli.tasks.plain import Classification

CPU = Runtime(torch.device("cpu"), batch_size=16)


def narrow(architecture):
    """As `mlp`, whose width of 512 the attacks on updates pay for by its square and its cube."""
    network = NETWORKS["mlp"](architecture)
    network.dense1 = nn.Linear(network.dense1.in_features, 160)
    network.dense2 = nn.Linear(160, 96)
    network.output = nn.Linear(96, architecture.classes)
    return network


NETWORKS["narrow"] = narrow
QUICK = {
    "model.name": "narrow",
    "split.test": 0.3,
    "federation.clients": 3,
    "federation.rounds": 3,
    "training.local_epochs": 1,
}
MEMORISING = {
    "model.name": "narrow",
    "split.test": 800,
    "split.members": 600,
    "federation.partition": "iid",
    "federation.clients": 4,
    "federation.rounds": 12,
    "training.local_epochs": 5,
    "training.batch_size": 32,
    "training.learning_rate": 0.05,
    "shadows.count": 3,
    "membership.prediction.steps": 200,
}


def flags(settings):
    return [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]


def noisy_table(rows=400, seed=0, features=24):
    """Numbers whose first four decide the label, but for the 60% of labels drawn at random."""
    rng = np.random.default_rng(seed)
    inputs = rng.normal(size=(rows, features))
    labels = np.where(rng.random(rows) < 0.6, rng.integers(4, size=rows), inputs[:, :4].argmax(1))
    return pa.table({f"x{n}": column for n, column in enumerate(inputs.T)} | {"label": labels})


def save(table, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path)
    return path


def png(pixels):
    content = io.BytesIO()
    Image.fromarray(pixels).save(content, "PNG")
    return content.getvalue()


def picture_table(pictures, labels):
    cells = [{"bytes": png(picture), "path": None} for picture in pictures]
    return pa.table({"image": cells, "label": labels})


def random_records(count, shape, classes=4, seed=0):
    generator = torch.Generator().manual_seed(seed)
    pixels = torch.randint(256, (count, *shape), generator=generator, dtype=torch.uint8)
    return Records(pixels, torch.randint(classes, (count,), generator=generator))


def snapshot(folder, pattern="**/*"):
    files = (path for path in folder.glob(pattern) if path.is_file() and path.name != ".lock")
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def load_data(source, **options):
    return load_dataset(
        load_profile("digits", {"data": {"source": str(source), **options}}), Classification()
    )


def failed(case):
    """The premises that opening it has refuted."""
    return [each for each in case.premises if each.status == "failed"]
