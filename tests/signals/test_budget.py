"""Every batch follows from the memory budget, and no score depends on its batch."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from cia_cli.base.batching import OutOfMemoryError, Peak
from cia_cli.base.errors import InputError
from cia_cli.base.runtime import Runtime
from cia_cli.core.cache import Cache
from cia_cli.core.records import MASK, Records
from cia_cli.core.stream import Round, held
from cia_cli.models.architecture import build, choose_architecture, initial_weights
from cia_cli.models.pretrained import TRIMS
from cia_cli.signals import backward, outputs, scorer, scratch
from cia_cli.signals.batches import Footprint, widths_of
from cia_cli.signals.cached import Signals
from cia_cli.signals.factors import Built
from cia_cli.signals.gradients import gradient_norms
from cia_cli.signals.matching import Matching
from cia_cli.signals.passes import Passes
from cia_cli.signals.viewed import Viewed
from tests.samples import random_records

CPU, SHAPE = Runtime(torch.device("cpu"), 128), (1, 8, 8)
CNN = choose_architecture("cnn", SHAPE, 4)
weights = partial(initial_weights, CNN, runtime=CPU)


def leave(monkeypatch, room):
    monkeypatch.setattr(Runtime, "room_to_go_on", property(lambda runtime: room))


def test_the_peak_counts_what_is_alive_at_once_and_no_view():
    given = torch.zeros(1000)
    with Peak() as peak:
        for _ in range(3):
            (given.view(10, -1) + 1).square()
    assert (peak.bytes, peak.alive) == (8000, 0)


def test_the_room_is_the_budget_less_what_is_in_use():
    def room(gigabytes):
        return replace(CPU, options=CPU.options.model_copy(update={"memory_gb": gigabytes})).room

    assert room(0.01) == 0
    assert CPU.room < room(10**6) < 10**15
    runtime = replace(CPU, options=CPU.options.model_copy(update={"memory_gb": 0.01}))
    assert (runtime.fitting(10**7, 16), CPU.fitting(10**7, 16)) == (2, 16)
    with pytest.raises(InputError, match="already take"):
        runtime.require_room()


@pytest.mark.parametrize("signal", ["outputs", "gradients"])
def test_the_work_stays_within_the_room_and_gives_the_same(signal, monkeypatch):
    network, records = build(CNN, weights(0), CPU), random_records(128, SHAPE)

    passes = Passes.of(network, records, CPU)

    def measured():
        with Peak() as peak:
            if signal == "outputs":
                return outputs.logits(network, records, CPU), peak.bytes
            return gradient_norms(passes, records), peak.bytes

    expected, ample = measured()
    leave(monkeypatch, ample // 3)
    found, peak = measured()
    assert peak <= ample // 3
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-6)


def test_a_batch_that_runs_out_is_halved_for_good(monkeypatch):
    network, records = build(CNN, weights(0), CPU), random_records(40, SHAPE)
    passes, sizes, forward = Passes.of(network, records, CPU), [], backward.Pass._forward
    expected = gradient_norms(passes, records)

    def small(self, batch):
        sizes.append(len(batch))
        if len(batch) > 12:
            raise torch.OutOfMemoryError
        return forward(self, batch)

    monkeypatch.setattr(backward.Pass, "_forward", small)
    for _ in range(2):
        torch.testing.assert_close(gradient_norms(passes, records), expected, rtol=1e-4, atol=0)
    assert sizes == [40, 20, *[10] * 8]


def test_a_record_that_cannot_fit_is_refused_with_what_would_help(monkeypatch):
    leave(monkeypatch, 1000)
    with pytest.raises(OutOfMemoryError, match=r"One record needs more.*runtime\.memory_gb"):
        Passes.of(build(CNN, weights(0), CPU), random_records(4, SHAPE), CPU)


def test_a_batch_holds_texts_of_one_width():
    mask = (torch.arange(24) < torch.tensor([3, 24, 4, 9, 22, 12])[:, None]).long()
    network = torch.nn.Identity()
    vars(network)[TRIMS] = True
    widths = widths_of(network, Records(mask, mask, {MASK: mask}))
    batches = [rows.tolist() for rows, _ in Footprint(1).batches(widths, CPU, len)]
    assert batches == [[1, 4], [3, 5], [0, 2]]


@pytest.mark.parametrize("deflated", [False, True])
def test_a_match_depends_neither_on_its_batch_nor_on_what_is_kept(deflated, tmp_path, monkeypatch):
    start, ends = weights(0), [held(weights(seed)) for seed in (1, 2)]
    round, records = Round(1, held(start), ends[0], (), ()), random_records(9, SHAPE, seed=1)
    views = {"as it is": replace, "mirrored": lambda b: replace(b, stored=b.stored.flip(-1))}
    names = [name for name in start if name.endswith("weight")]
    how = Matching(
        own=random_records(70, SHAPE),
        tensors=(*names[:2], names[-1]),
        metrics=("own", "pooled-adam"),
        views=views,
        deflated=deflated,
    )

    def matches(name, size, *requests):
        signals = Signals(CNN, Runtime(CPU.device, size), Cache(tmp_path / name))
        return [signals.matches(round, ends, each, how)[0] for each in requests][-1]

    expected = matches("whole", 128, records)
    assert expected.shape == (9, 2, 2, 3, 2)
    found = [matches("parts", 5, records[6:], records[:2], records)]
    monkeypatch.setattr(scratch, "_MOST_ON_DISK", 0)
    found.append(matches("unkept", 128, records))
    for each in found:
        np.testing.assert_allclose(each, expected, atol=2e-3 * expected.std())


class Placed(torch.nn.Module):
    """Its table of positions is looked up once for a whole batch."""

    def __init__(self):
        super().__init__()
        self.positions, self.head = torch.nn.Embedding(5, 6), torch.nn.Linear(30, 4)

    def forward(self, rows):
        return self.head((rows + self.positions(torch.arange(5))).tanh().flatten(1))


def test_a_record_that_goes_alone_has_its_gradient_in_the_same_form():
    records = Records(torch.randn(5, 5, 6), torch.arange(5) % 4)
    passes = Passes.of(Placed(), records, Runtime(CPU.device, 4))

    def form(batch):
        return [type(part) for part in batch.gradients("positions.weight")]

    found = passes.over(Viewed.in_all(records), ["positions.weight"], form)
    assert [(len(rows), forms) for rows, forms in found] == [(4, [Built]), (1, [Built])]


def test_rounded_products_move_plain_cosines_little_and_matches_not_at_all(tmp_path, monkeypatch):
    start, end, records = weights(0), held(weights(1)), random_records(32, SHAPE, seed=2)
    how = Matching(own=random_records(40, SHAPE), tensors=("dense1.weight",))
    monkeypatch.setattr(scorer, "WORTH_FAST_PRODUCTS", 0)

    def signals(is_rounded):
        monkeypatch.setattr(Runtime, "has_bfloat16", is_rounded)
        each = Signals(CNN, CPU, Cache(tmp_path / str(is_rounded)))
        cosines = each.cosines(start, [end], records)
        return cosines, each.matches(Round(1, held(start), end, (), ()), [end], records, how)[0]

    (rounded, matches), (exact, expected) = signals(True), signals(False)
    assert 0 < (rounded - exact).std() < 0.02 * exact.std()
    np.testing.assert_array_equal(matches, expected)
