"""`auto` gives large pictures a small network."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from cia_cli import train
from cia_cli.data.sources import load_dataset
from cia_cli.federation.plan import Plan
from cia_cli.models.architecture import choose_architecture, skeleton
from cia_cli.models.layout import mixes_records
from cia_cli.runs.reader import Run
from cia_cli.schema.profile import load_profile
from cia_cli.tasks.catalogue import task_named
from tests.samples import picture_table, save


@pytest.fixture
def settings():
    """Noisy pictures, of which one class is brighter at the top and the other at the bottom."""
    labels = np.arange(60) % 2
    pixels = np.random.default_rng(0).integers(200, size=(60, 4, 4, 3), dtype=np.uint8)
    pixels[labels == 0, :2] += 55
    pixels[labels == 1, 2:] += 55
    source = str(save(picture_table(pixels, labels), Path("pictures.parquet")))
    small = {"federation.clients": 1, "federation.rounds": 2, "split.test": 20, "split.members": 30}
    return {"data.source": source, "data.size": 65, **small}


@pytest.mark.parametrize("sides", [(224, 224), (1024, 1024), (9, 700), (8, 8)])
def test_it_stays_small_and_keeps_records_apart(sides):
    network = skeleton(choose_architecture("photo-cnn", (3, *sides), 10))
    assert sum(each.numel() for each in network.parameters()) < 1.5e6
    assert not mixes_records(network)


def test_auto_takes_it_and_it_learns_by_the_default_recipe(settings):
    run = Run.open(Path(train(settings=settings).run))
    assert run.manifest.architecture.name == "photo-cnn"
    assert run.markers[-1].metrics.test_accuracy.value > 0.8


@pytest.mark.parametrize(("side", "stored"), [(64, None), (65, "cnn")])
def test_small_pictures_and_stored_runs_keep_their_network(settings, side, stored):
    profile = load_profile("digits", settings | {"data.size": side})
    dataset = load_dataset(profile, task_named(None))
    before = stored and choose_architecture(stored, dataset.records.shape, 2)
    assert Plan.draw(profile, dataset, None, before).architecture.name == "cnn"


def test_a_run_that_auto_gave_cnn_resumes_with_it(settings, monkeypatch):
    with monkeypatch.context() as before:
        before.setattr("cia_cli.federation.plan._MOST_PIXELS_FOR_CNN", 10**9)
        train(settings=settings | {"training.local_epochs": 1}, out="run")
    shapes = {name: t.shape for name, t in Run.open(Path("run")).rounds()[-1].result().items()}
    shutil.rmtree("run/rounds/0002")
    train(out="run", resume=True)
    assert {n: t.shape for n, t in Run.open(Path("run")).rounds()[-1].result().items()} == shapes
