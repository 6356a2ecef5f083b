import json
from pathlib import Path

import numpy as np
import opacus
import pytest
import torch
from opacus.accountants import PRVAccountant
from opacus.optimizers import DPOptimizer

from cia_cli import InputError, train
from cia_cli.models.architecture import build, choose_architecture, initial_weights
from cia_cli.models.networks import NETWORKS
from cia_cli.plugin import Workload
from cia_cli.runs.reader import Run
from cia_cli.schema.profile import TrainingOptions
from cia_cli.training.recipe import Job
from cia_cli.training.trainer import train_many
from cia_plugins.defences import DpSgdOptions, DropoutOptions, WeightDecayOptions
from cia_plugins.defences.dp_sgd import DpSgd
from cia_plugins.defences.regularisation import Dropout, WeightDecay
from tests.samples import CPU, QUICK, flags, random_records, snapshot

SHAPE = (1, 8, 8)
ARCHITECTURE = choose_architecture("cnn", SHAPE, 4)
START = initial_weights(ARCHITECTURE, 0, CPU)


def flat(weights):
    return torch.cat([weights[name].flatten() for name in sorted(weights)])


def gradient(network):
    return torch.cat([parameter.grad.flatten() for parameter in network.parameters()])


@pytest.fixture
def first_round(data):
    """With those defences: the changes that the clients sent, their shares, and the model's."""

    def play(**defences):
        settings = QUICK | {"data.source": str(data), "federation.rounds": 1}
        folder = train(
            settings=settings
            | {"defence": {name.replace("_", "-"): options for name, options in defences.items()}}
        ).run
        (round,) = Run.open(Path(folder)).rounds()
        start, counts = flat(round.start()), torch.tensor([u.count for u in round.updates])
        sent = torch.stack([flat(update.load()) - start for update in round.updates])
        return sent, counts / counts.sum(), flat(round.result()) - start

    return play


def test_client_noise_clips_and_then_adds_its_own_noise_at_each_client(first_round):
    plain, _, _ = first_round()
    sent, shares, change = first_round(client_noise={"clip": 0.01, "noise": 0.002})
    assert plain.norm(dim=1).min() > 0.01
    noise = sent - 0.01 * plain / plain.norm(dim=1, keepdim=True)
    assert noise.std(dim=1).tolist() == pytest.approx([2e-5] * 3, rel=0.02)
    assert abs(np.corrcoef(noise)[0, 1]) < 0.02
    torch.testing.assert_close(change, shares @ sent, atol=1e-7, rtol=0)


def test_server_noise_hides_nothing_from_the_server(first_round):
    plain, _, _ = first_round()
    sent, shares, change = first_round(server_noise={"clip": 0.01, "noise": 0.002})
    assert torch.equal(sent, plain)
    noise = change - shares @ (0.01 * plain / plain.norm(dim=1, keepdim=True))
    assert noise.std().item() == pytest.approx(2e-5 * shares.max().item(), rel=0.02)


def test_a_short_update_is_not_stretched_to_the_clip(first_round):
    sent, _, _ = first_round(client_noise={"clip": 100, "noise": 0})
    torch.testing.assert_close(sent, first_round()[0], atol=1e-7, rtol=0)


def test_top_k_sends_the_largest_entries_and_random_k_any(first_round):
    plain = first_round()[0][0]
    top, random = (first_round(**{name: {"keep": 0.1}})[0][0] for name in ("top_k", "random_k"))
    assert (top != 0).float().mean().item() == pytest.approx(0.1, abs=1e-3)
    assert top[top != 0].abs().min() >= plain[top == 0].abs().max() - 1e-8
    assert (random[top != 0] != 0).float().mean().item() == pytest.approx(0.1, abs=0.02)
    torch.testing.assert_close(random[random != 0], plain[random != 0], atol=1e-7, rtol=0)


def test_weight_decay_equals_torchs():
    options, records = TrainingOptions(batch_size=4), random_records(12, SHAPE)
    decay = WeightDecay(WeightDecayOptions(strength=0.5))
    job = Job(START, records, options, 1, seed=0, safeguards=(decay,))
    network = build(ARCHITECTURE, START, CPU)
    sgd = torch.optim.SGD(network.parameters(), lr=0.01, momentum=0.9, weight_decay=0.5)
    for rows in job.order(0).split(4):
        sgd.zero_grad()
        torch.nn.functional.cross_entropy(
            network(records[rows].inputs), records.labels[rows]
        ).backward()
        sgd.step()
    (trained,) = train_many(ARCHITECTURE, [job], CPU)
    torch.testing.assert_close(flat(trained), flat(network.state_dict()))


def test_dropout_acts_in_training_only_and_spares_the_records():
    architecture = choose_architecture("mlp", SHAPE, 4)
    network = build(architecture, initial_weights(architecture, 0, CPU), CPU)
    inputs, seen = random_records(50, SHAPE).inputs, {}
    Dropout(DropoutOptions(rate=0.5)).prepare(network)
    for layer in (network.dense1, network.dense2):
        layer.register_forward_hook(lambda layer, given, _: seen.update({layer: given[0] != 0}))
    network.eval()(inputs)
    whole = seen[network.dense2].sum()
    network.train()(inputs)
    assert seen[network.dense1].all()
    assert (seen[network.dense2].sum() / whole).item() == pytest.approx(0.5, abs=0.03)


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("clip", [0.05, 1.25, 100])
def test_dp_sgd_clips_as_opacus_does(clip):
    network, batch = build(ARCHITECTURE, START, CPU).train(), random_records(7, SHAPE)
    # Opacus's per-record gradients assume the default memory layout.
    plain = NETWORKS["cnn"](ARCHITECTURE)
    plain.load_state_dict(START)
    theirs, inputs = opacus.GradSampleModule(plain), torch.tensor(batch.inputs.tolist())
    sgd = torch.optim.SGD(theirs.parameters(), lr=0)
    optimiser = DPOptimizer(sgd, noise_multiplier=0, max_grad_norm=clip, expected_batch_size=10)
    torch.nn.functional.cross_entropy(theirs(inputs), batch.labels).backward()
    optimiser.step()
    DpSgd(DpSgdOptions(clip=clip, noise=0)).learner(Workload(40, 10, 1)).backward(network, batch)
    torch.testing.assert_close(gradient(network), gradient(theirs), rtol=1e-3, atol=1e-7)


def test_dp_sgd_adds_the_noise_and_draws_the_batches_that_its_epsilon_assumes():
    learner = DpSgd(DpSgdOptions(epsilon=2, clip=3)).learner(Workload(400, 50, 6))
    network = build(ARCHITECTURE, START, CPU)
    with CPU.seeded(0):
        # An empty batch must be noised like any other.
        learner.backward(network, random_records(0, SHAPE))
        epochs = [learner.batches() for _ in range(100)]
    sizes = np.array([[len(batch) for batch in epoch] for epoch in epochs])
    assert sizes.shape == (100, 8)
    assert (sizes.mean(), sizes.var()) == pytest.approx((50, 50 * 7 / 8), rel=0.15)
    accountant = PRVAccountant()
    for _ in range(6 * 8):
        accountant.step(noise_multiplier=gradient(network).std().item() * 50 / 3, sample_rate=1 / 8)
    assert learner.guarantee.epsilon == pytest.approx(accountant.get_epsilon(1e-5), rel=0.01)
    assert 1.95 < learner.guarantee.epsilon <= 2


def test_the_runs_epsilon_covers_all_rounds(data):
    settings = QUICK | {"data.source": str(data), "defence.dp-sgd.noise": 2}
    short, long = (train(settings=settings | {"federation.rounds": n}).defences[0] for n in (1, 4))
    assert long.guarantee.epsilon > 1.7 * short.guarantee.epsilon
    (clipped,) = train(settings=settings | {"defence.dp-sgd.noise": 0}).defences
    assert clipped.guarantee is clipped.options["epsilon"] is None


def test_a_defended_run_resumes_to_the_same_weights(cia, data, tmp_path):
    names = ["dropout", "dp-sgd", "random-k", "client-noise", "server-noise"]
    defences = [word for name in names for word in ("--defence", name)]
    trained = cia.json("fl", "train", "--data", data, *flags(QUICK), *defences, "--out", "run")
    assert [use["name"] for use in trained["defences"]] == names
    before = snapshot(tmp_path / "run", "rounds/**/*")
    (tmp_path / "run/rounds/0002/round.json").unlink()
    cia.ok("fl", "train", "--resume", "--out", "run")
    assert snapshot(tmp_path / "run", "rounds/**/*") == before
    marker = json.loads(before["rounds/0001/round.json"])
    assert marker["updates"][0]["stage"] == "before_defence"
    assert "top-k" in cia.refusal("fl", "train", "--resume", "--out", "run", "--defence", "top-k")


def test_secure_aggregation_withholds_the_updates_from_every_command(cia, data):
    cia.ok("fl", "train", "--data", data, *flags(QUICK), "--defence", "secure-aggregation")
    for command in (["sia"], ["chain", "--mia", "oracle"], ["mia", "--method", "trajectory"]):
        assert "Not tested: the defence secure-aggregation" in cia.refusal("attack", *command)
    assert cia.json("attack", "mia", "--method", "trajectory-aggregate")["view"] == "aggregate"


@pytest.mark.parametrize(
    ("defence", "words"),
    [
        ({"dp-sdg": {}}, "Did you mean 'dp-sgd'"),
        ({"top-k": {"keep": 10}}, "defence.top-k.keep"),
        ({"dp-sgd": {"epsilon": 1e-6}}, "defence.dp-sgd.epsilon.*0.05"),
        ({"server-noise": {}, "secure-aggregation": {}}, "Clip at the clients"),
    ],
)
def test_a_bad_defence_is_refused_before_a_run_is_made(data, tmp_path, defence, words):
    with pytest.raises(InputError, match=words):
        train(settings=QUICK | {"data.source": str(data), "defence": defence})
    assert not (tmp_path / "runs").exists()
