"""Weights as they really arrive: wrapped, rounded, weighted by fractions, or diverged."""

from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from cia_cli import Recorder
from cia_cli.base.errors import InputError
from cia_cli.models.names import matched
from cia_cli.runs.reader import Run
from cia_cli.sources.rounds.rounding import ROUNDED_AWAY
from cia_cli.threat.views import as_participant
from tests.handover import parts
from tests.handover.parts import as_read, layers, opened, record, whole
from tests.handover.recordings import Loop, dense
from tests.samples import failed


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        ("_orig_mod.module._module.fc.weight", "fc.weight"),
        ("fc.weight", "module._orig_mod.fc.weight"),
        ("encoder._orig_mod.layer.module.bias", "_module.encoder.layer.bias"),
        ("module.base_model.model.q.lora_A.weight", "q.lora_A.default.weight"),
        ("base_model.model.q.lora_B.weight", "base_model.model.q.lora_B.site.weight"),
        ("base_model.model.q.base_layer.weight", "q.weight"),
        ("base_model.model.head.bias", "_orig_mod.head.modules_to_save.default.bias"),
        ("words.lora_embedding_A", "words.lora_embedding_A.default"),
        ("q.lora_magnitude_vector", "q.lora_magnitude_vector.default.weight"),
    ],
)
def test_a_name_is_found_through_any_wrappers(given, wanted):
    assert matched([given], ["other.weight", wanted]) == {given: wanted}


def test_a_layer_that_is_called_module_keeps_its_own_tensors():
    own = ["module.weight", "weight", "submodule.bias"]
    assert list(matched(own[::-1], own).values()) == own[::-1]
    assert matched(["subbias"], own) == {"subbias": "subbias"}
    compiled = [f"_orig_mod.{name}" for name in own]
    assert list(matched(compiled, own).values()) == own
    assert list(matched([f"module.{name}" for name in own], own).values()) == own


def test_clients_under_nested_wrappers_are_read_as_the_plain_model():
    def nested(local, start):
        return {
            f"_orig_mod.module.{n}".replace("2.", "2._module."): t for n, t in whole(local).items()
        }

    expected = record(layers(), sent=nested)
    assert_close(as_read(opened(layers)), expected, rtol=0, atol=0)


def private_and_parallel():
    from opacus import GradSampleModule

    model = dense()
    model[2] = torch.compile(model[2])
    return nn.DataParallel(GradSampleModule(model))


def in_bfloat16():
    return dense().bfloat16()


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    loop = Loop(rounds=2)
    run = loop.record(tmp_path_factory.mktemp("plain") / "run")
    return loop, run, loop.audit(run, only="trajectory").adversaries[3].strongest


@pytest.mark.parametrize("factory", [private_and_parallel, in_bfloat16])
def test_a_factory_may_return_the_model_as_it_was_set_up_to_train(plain, factory):
    loop, run, expected = plain
    found = loop.audit(run, model=factory, only="trajectory").adversaries[3].strongest
    assert found.auc.value == pytest.approx(expected.auc.value, abs=1e-3)
    assert expected.auc.low > 0.85


def rounded(local, start, share=1.0):
    return {n: start[n].lerp(t, share).bfloat16() for n, t in whole(local).items()}


def test_bfloat16_is_read_without_the_starts_own_rounding():
    def all_but_one_row(local, start):
        sent = rounded(local, start)
        sent["0.weight"][0] = start["0.weight"][0]
        return sent

    expected, case = record(layers(), sent=all_but_one_row), opened(layers)
    start, local, *_ = as_read(case)[0]
    assert_close(local["0.weight"][0], start["0.weight"][0], rtol=0, atol=0)
    assert_close(local["0.weight"][1:], expected[0][1]["0.weight"][1:], rtol=0, atol=2e-3)
    assert failed(case) == []


@pytest.mark.parametrize("widened", [torch.bfloat16, torch.float32])
def test_changes_that_rounding_hides_stop_a_pass(widened):
    def tiny(local, start):
        return {name: each.to(widened) for name, each in rounded(local, start, 0.002).items()}

    record(layers(), sent=tiny)
    assert ROUNDED_AWAY in failed(opened(layers))


def test_fractional_weights_keep_their_proportions():
    with Recorder("run") as recorder:
        recorder.start_round(model := layers())
        for client, count in (("a", 0.75), ("b", 0.25), ("c", 0)):
            recorder.add_update(client, layers(), count=count)
        recorder.add_update("d", layers(), count=float("nan"))
        recorder.end_round(model)
    (round,) = Run.open(Path("run")).rounds()
    assert [update.count for update in round.updates] == [0.75, 0.25, 0]
    assert "its count is nan" in recorder.problems[0]
    heard = type(round)(1, round.start, round.result, ("a", "b", "c"), round.updates)
    assert as_participant(heard, "a").share == 0.75


def test_an_update_with_nan_is_left_out_and_named(plain):
    loop, run, expected = plain
    rounds = Run.open(run).rounds()
    with Recorder("run") as recorder:
        for round in rounds:
            recorder.start_round(start := round.start())
            for update in round.updates:
                recorder.add_update(update.client, update.load(), count=update.count)
            if round.number == 2:
                recorder.add_update("Elm", {name: each * torch.nan for name, each in start.items()})
            recorder.end_round(round.result())
    found = loop.audit("run", only="trajectory")
    assert found.adversaries[3].strongest.auc.value == pytest.approx(expected.auc.value, abs=0.02)
    assert "Updates with NaN or infinity are left out: Elm in round 2." in found.warnings
    assert found.problems == []


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_one_bad_entry_does_not_get_an_update_past_the_gate(value):
    calls = iter(range(4))

    def spoilt(local, start):
        sent = whole(local)
        sent["2.bias"][0] = value if next(calls) == 3 else sent["2.bias"][0]
        return sent

    record(layers(), sent=spoilt)
    case = opened(layers)
    assert [round.participants for round in case.rounds] == [("Ash", "Birch"), ("Ash",)]
    assert "holds mostly numbers" in failed(case)[0].cause


def test_a_global_model_with_nan_is_refused():
    record(parts.layers(), released=lambda model: {n: t / 0 for n, t in whole(model).items()})
    with pytest.raises(InputError, match="global model holds NaN or infinity, first in round 1"):
        opened(layers)
