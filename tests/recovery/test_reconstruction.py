"""Inversion and the malicious server, where they must succeed and where they must not."""

import csv
import shutil
from dataclasses import replace
from itertools import permutations
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio

import cia_cli
from cia_cli.base.errors import NotApplicableError
from cia_cli.kinds.recovery.pairing import Likeness
from cia_cli.plugin import ReconstructionAttack
from cia_cli.schema.registry import installed
from cia_plugins.reconstruction.matching import GradientMatch
from tests.diffusion.small import pixels
from tests.samples import noisy_table, picture_table, random_records, save

ONE_STEP = {"federation.protocol": "sgd", "federation.rounds": 1, "federation.partition": "iid"}
BRIEF = {"reconstruction.inversion.iterations": 300}


def trained(table, settings, name="run"):
    source = {"data.source": str(save(table, Path(f"{name}.parquet").absolute()))}
    return cia_cli.train(settings=source | settings, out=name).run


def pictures(seed=0):
    arrays = (255 * pixels(400, seed, side=8)).byte().permute(0, 2, 3, 1).numpy()
    return picture_table(arrays, np.arange(400) % 4)


def rows():
    colours = np.random.default_rng(1).choice(["red", "green", "=blue"], 400)
    return noisy_table(features=12).append_column("colour", pa.array(colours))


def test_pictures_come_out_of_one_step_and_go_only_to_the_sheet(cia):
    settings = ONE_STEP | {"training.batch_size": 4, "federation.clients": 2, "model.name": "cnn"}
    run = trained(pictures(), settings)
    flags = (
        "--set",
        "reconstruction.inversion.iterations=100",
        "--run",
        run,
        "--client",
        1,
        "--save",
        "out",
    )
    found = cia.json("attack", "reconstruct", *flags)

    figures = found["reconstruction"]
    assert (figures["recovered"]["value"], figures["baseline"]["value"]) == (1, 0)
    assert (figures["client"], figures["records"], figures["leak"]) == ("1", 4, True)
    assert Image.open(found["sheet"]).height > 128
    assert not list(Path(run).rglob("*.png"))


def test_rows_come_out_of_a_round_and_not_out_of_another_runs():
    settings = {"split.members": 12, "federation.clients": 2, "federation.partition": "iid"}
    settings |= {"federation.rounds": 1, "training.batch_size": 3, "training.local_epochs": 2}
    run, other = trained(rows(), settings), trained(rows(), settings | {"seed": 1}, "other")
    found = cia_cli.attack_reconstruct(run=run, settings=BRIEF, save="out")

    assert (found.reconstruction.steps, found.reconstruction.leak) == (4, True)
    assert found.reconstruction.recovered.value > 0.8
    assert found.reconstruction.baseline.value == 0
    original, guess, *_ = csv.DictReader(Path(found.sheet).read_text().splitlines())
    row = rows().take([int(original["record"])]).to_pylist()[0]
    assert float(original["x0"]) == pytest.approx(row["x0"], abs=1e-4)
    assert original["colour"] == guess["colour"] == row["colour"].replace("=", "'=")

    shutil.rmtree(Path(other, "rounds"))
    Path(run, "rounds").rename(Path(other, "rounds"))
    unseen = cia_cli.attack_reconstruct(run=other, settings=BRIEF).reconstruction
    assert (unseen.recovered.value, unseen.leak) == (0, False)


@pytest.mark.parametrize("protocol", ["sgd", "fedavg"])
def test_a_malicious_server_sees_through_secure_aggregation_and_not_dp_sgd(cia, protocol):
    settings = ONE_STEP | {"federation.protocol": protocol, "federation.clients": 4}
    settings |= {"training.batch_size": 16, "split.members": 64, "defence.secure-aggregation": {}}
    run = trained(pictures(), settings | {"model.name": "mlp"})
    private = settings | {"model.name": "mlp", "defence.dp-sgd.noise": 1}
    attack = "attack", "reconstruct", "--method", "malicious-server", "--run"
    found, stopped = (cia.json(*attack, r) for r in (run, trained(pictures(), private, "private")))

    figures = found["reconstruction"]
    assert (found["malicious"], figures["records"], figures["threshold"]) == (True, 64, 30)
    assert (figures["recovered"]["low"] > 0.5, figures["baseline"]["value"]) == (True, 0)
    assert stopped["reconstruction"]["recovered"]["value"] == 0
    assert "malicious server was played" in str(cia_cli.attack_mia("loss", run=run).warnings)
    assert "withholds the server's view" in cia.refusal("attack", "reconstruct", "--run", run)


def test_the_factored_cosine_is_that_of_the_built_gradients(install, run):
    def both_ways(context, options):
        own, network = context.own_records, context.network(context.start)
        loss = torch.nn.functional.cross_entropy(network(own[:5].inputs), own[:5].labels)
        gradients = torch.autograd.grad(loss, list(map(network.get_parameter, context.change)))
        pair = (torch.cat([t.flatten() for t in ts]) for ts in (gradients, context.change.values()))
        plain = GradientMatch(context, network, own, False).cosine(own[:5], 1).item()
        assert plain == pytest.approx(float(torch.cosine_similarity(*pair, 0)), abs=1e-5)
        exact = replace(context, change=dict(zip(context.change, gradients, strict=True)))
        whitened = GradientMatch(exact, context.network(context.start), own, True)
        assert whitened.cosine(own[:5], 1).item() == pytest.approx(1, abs=1e-4)
        return own[:0].inputs

    install(replace(installed().find(ReconstructionAttack, "inversion"), name="x", code=both_ways))
    assert cia_cli.attack_reconstruct("x", run=run).reconstruction.guesses == 0


def test_pairing_is_the_best_of_all_orders_by_scikit_images_psnr():
    records, guesses = (random_records(4, (3, 4, 4), seed=seed) for seed in (0, 1))
    values, places = Likeness(records, ()).paired(records, guesses.inputs)

    def decibels(order):
        pairs = zip(records.stored.numpy(), guesses.stored.numpy()[list(order)], strict=True)
        return [peak_signal_noise_ratio(*pair) for pair in pairs]

    assert values == pytest.approx(max(map(decibels, permutations(range(4))), key=sum), abs=1e-4)
    assert values == pytest.approx(decibels(places), abs=1e-4)


def test_what_cannot_be_reconstructed_is_refused_with_its_cause(cia, run):
    attack = "attack", "reconstruct", "--run", run
    assert "Choose --round from: 1, 2, 3" in " ".join(cia.refusal(*attack, "--round", 9).split())
    assert "Unknown client" in cia.refusal(*attack, "--client", "x")
    assert "most_records" in cia.refusal(
        *attack, "--set", "reconstruction.inversion.most_records=2"
    )
    text = cia_cli.train("embedding", settings={"federation.rounds": 1, "split.most": 300}).run
    with pytest.raises(NotApplicableError, match="attack embedding"):
        cia_cli.attack_reconstruct(run=text)
