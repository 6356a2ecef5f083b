"""Training within the memory budget: batches in parts, and how much goes on at once."""

import gc
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn

from cia_cli import CiaError, train
from cia_cli.base.batching import Peak
from cia_cli.base.progress import Note
from cia_cli.base.runtime import Runtime
from cia_cli.base.settings import RuntimeOptions
from cia_cli.core.records import MASK, Records
from cia_cli.core.weights import size_in_bytes
from cia_cli.federation.sgd import SynchronisedSgd
from cia_cli.models.architecture import TASK_TAG, choose_architecture, initial_weights
from cia_cli.schema.profile import TrainingOptions
from cia_cli.training import stacked, steps, trainer
from cia_cli.training.defences import Learner
from cia_cli.training.outline import Workload
from cia_cli.training.recipe import Job, Recipe
from cia_cli.training.steps import Steps
from cia_plugins.defences import DpSgdOptions
from cia_plugins.defences.dp_sgd import DpSgd
from tests.samples import CPU, QUICK, random_records

SHAPE = (1, 16, 16)
RECORDS, OPTIONS = random_records(22, SHAPE), TrainingOptions(batch_size=22)
# About five records' passes through `wide`, in the half of it that parts get.
TIGHT = 2 * 10**6
CNN = choose_architecture("cnn", SHAPE, 4)
START = initial_weights(CNN, 0, CPU)
JOB = Job(START, RECORDS, OPTIONS, epochs=2, seed=0)
# Four copies of the weights, and a few records.
TIGHT_FOR_CNN = 5 * size_in_bytes(START)


@pytest.fixture(autouse=True)
def _no_collections(monkeypatch):
    """One takes a good part of a second, and here there is nothing to free."""
    monkeypatch.setattr(gc, "collect", lambda: None)


@pytest.fixture
def leave(monkeypatch):
    """Sets the bytes that the budget has left."""
    monkeypatch.setattr("cia_cli.base.runtime._LEAST_ROOM", 0)
    return lambda room: monkeypatch.setattr(Runtime, "room", room)


def wide(*between):
    """Its activations are far larger than its weights. `sizes` has the size of each pass."""
    with CPU.seeded(0):
        layers = nn.Conv2d(1, 64, 3, padding=1), *between, nn.Tanh(), nn.AvgPool2d(8)
        network = nn.Sequential(*layers, nn.Flatten(), nn.Linear(256, 4))
    vars(network).update({TASK_TAG: "classification", "sizes": []})
    network.register_forward_pre_hook(lambda network, given: network.sizes.append(len(given[0])))
    return network


def gradient(network, room=None, learner=None):
    taken = Steps(network, RECORDS, OPTIONS, CPU, learner, room)
    network.sizes.clear()
    with CPU.seeded(1), Peak() as peak:
        taken.backward(RECORDS)
    assert room is None or peak.bytes <= room
    return [each.grad for each in network.parameters()]


def private():
    return DpSgd(DpSgdOptions(clip=0.1, noise=0.01)).learner(Workload(44, 22, 1))


@pytest.mark.parametrize("learner", [None, private()], ids=["plain", "dp-sgd"])
def test_parts_stay_within_the_room_and_give_the_whole_batchs_gradient(learner):
    parted = gradient(network := wide(), TIGHT, learner)
    assert sum(network.sizes) == 22
    assert 1 < max(network.sizes) < 11
    torch.testing.assert_close(parted, gradient(wide(), None, learner), rtol=1e-4, atol=1e-7)


def test_a_model_that_surely_fits_is_not_tried_out():
    assert Steps(network := wide(), RECORDS, OPTIONS, CPU).part is None
    assert network.sizes == []


def test_trying_out_leaves_no_trace_and_spares_a_learner_that_may_remember():
    network, learner = wide(nn.BatchNorm2d(64), nn.Dropout()), Learner(list, pytest.fail)
    before, state = trainer.weights_of(network), torch.get_rng_state()
    assert Steps(network, RECORDS, OPTIONS, CPU, learner, 10 * TIGHT).part is None
    assert network.sizes
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), state)
    assert all(each.grad is None for each in network.parameters())


def test_texts_are_measured_by_the_longest():
    class Trimming(nn.Embedding):
        def forward(self, tokens, attention_mask):
            return super().forward(tokens[:, : attention_mask.sum(dim=1).max()]).mean(dim=1)

    network, mask = Trimming(2, 256), torch.ones(22, 256, dtype=torch.int64)
    vars(network)[TASK_TAG] = "classification"
    mask[:-1, 1:] = 0
    texts = Records(mask, RECORDS.labels, {MASK: mask})
    assert Steps(network, texts, OPTIONS, CPU, room=TIGHT).part < 8


@pytest.mark.parametrize("learner", [None, private()], ids=["plain", "dp-sgd"])
def test_running_out_in_the_middle_of_a_backward_pass_counts_no_record_twice(learner):
    def only_six_fit(_):
        if network.sizes[-1] > 6:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")

    network = wide()
    # By then the last layer has its gradient.
    network[0].weight.register_hook(only_six_fit)
    torch.testing.assert_close(gradient(network, None, learner), gradient(wide(), None, learner))
    assert network.sizes == [22, 11, 5, 5, 5, 5, 2]


@pytest.mark.parametrize(
    ("between", "learner", "room", "said"),
    [
        ([], None, 10**5, "even one record .* shorter texts"),
        ([nn.BatchNorm2d(64)], None, TIGHT, "BatchNorm .* training.batch_size"),
        ([], Learner(list, pytest.fail), TIGHT, "needs the whole batch"),
    ],
)
def test_what_cannot_fit_is_refused_before_any_step(between, learner, room, said):
    with pytest.raises(CiaError, match=said):
        Steps(wide(*between), RECORDS, OPTIONS, CPU, learner, room)


def test_a_saving_is_tried_only_before_refusing(monkeypatch):
    def shrink(network):
        network[0].stride, network[2].kernel_size, network[2].stride = (8, 8), 1, 1
        return True

    monkeypatch.setattr(steps, "checkpoint", shrink)
    for room, stride in (TIGHT, (1, 1)), (10**5, (8, 8)):
        assert Steps(network := wide(), RECORDS, OPTIONS, CPU, room=room).part != 0
        assert network[0].stride == stride


def test_clients_and_synchronised_sgd_train_in_parts_as_they_do_whole(leave, monkeypatch):
    def trained():
        sgd = SynchronisedSgd(CNN, lambda *_: RECORDS, [("a", "b")], Recipe(OPTIONS), 0, CPU)
        return trainer.train_one(CNN, JOB, CPU), next(sgd.rounds(START)).result()

    whole, sizes, loss = trained(), set(), steps.batch_loss
    monkeypatch.setattr(steps, "batch_loss", lambda n, b: (sizes.add(len(b)), loss(n, b))[1])
    leave(TIGHT_FOR_CNN)
    torch.testing.assert_close(trained(), whole, rtol=0, atol=1e-6)
    assert max(sizes) < 22


def test_the_budget_bounds_workers_stacks_and_waiting_jobs(leave, monkeypatch):
    def at_once(room, **options):
        def jobs():
            for _ in range(40):
                drawn.append(JOB)
                yield JOB

        leave(room)
        drawn = []
        next(trainer.train_many(CNN, jobs(), replace(CPU, options=RuntimeOptions(**options))))
        return widths.pop(), len(drawn)

    def forks(train, jobs, workers):
        widths.append(workers)
        return [START] * len(jobs)

    widths = []
    monkeypatch.setattr(trainer, "_WORTH_A_FORK", 0)
    monkeypatch.setattr(trainer.forks, "in_forks", forks)
    monkeypatch.setattr(stacked._Stack, "trained", lambda s: forks(None, s._jobs, len(s._jobs)))
    assert at_once(10**11, workers=8) == (8, 40)
    assert at_once(10**11, trainer="stacked") == (40, 40)
    for options in {"workers": 8}, {"trainer": "stacked"}:
        side_by_side, waiting = at_once(80 * size_in_bytes(START), **options)
        assert (1 < side_by_side < 8, waiting) == (True, 10)


def test_records_that_do_not_fit_go_to_the_device_by_the_batch(leave, monkeypatch):
    job = replace(JOB, records=random_records(9000, SHAPE), stop_at_loss=None, epochs=1)
    job = replace(job, learner=Learner(lambda: [torch.arange(2)], lambda network, batch: None))
    job, moved, to = replace(job, options=TrainingOptions(batch_size=2)), [], Records.to
    monkeypatch.setattr(Records, "to", lambda r, device: (moved.append(len(r)), to(r, device))[1])
    for room, most in (10**9, 9000), (TIGHT_FOR_CNN, 2):
        leave(room)
        moved.clear()
        trainer.train_one(CNN, job, CPU)
        assert max(moved) == most


def test_a_training_that_cannot_fit_leaves_no_run(cia, data, leave):
    leave(200_000)
    said = cia.refusal("fl", "train", "--data", data, "--model", "narrow", "--out", "run")
    assert "Training on even one record" in said
    assert not Path("run").exists()


def test_a_training_in_parts_says_that_it_may_not_repeat_exactly(leave, data):
    leave(420_000)
    events = []
    train(
        settings=QUICK | {"data.source": str(data), "federation.rounds": 1}, progress=events.append
    )
    said = " ".join(event.text for event in events if isinstance(event, Note))
    assert "summed over parts" in said
    assert "not give exactly the same weights" in said
