"""Recordings that hold only some tensors must be read as the whole models that trained."""

from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from safetensors.torch import save_file
from torch.testing import assert_close

from cia_cli.base.errors import InputError
from cia_cli.models.recorded import Conformed
from cia_cli.runs.reader import Run
from cia_cli.schema.manifest import Architecture
from cia_cli.schema.profile import Lora
from cia_cli.sources.rounds.statistics import LOCAL_STATISTICS
from tests import hub_models
from tests.handover import parts
from tests.handover.parts import as_read, opened, record, whole
from tests.handover.recordings import Loop, dense, with_batch_norm
from tests.samples import failed


def trained(model):
    return {name: each for name, each in model.named_parameters() if each.requires_grad}


def as_list(part):
    return lambda model: list(part(model).values())


def difference(part):
    return lambda local, start: {name: each - start[name] for name, each in part(local).items()}


FORMS = {
    "updates by name": (parts.random_base, {"sent": lambda local, _: trained(local)}),
    "updates as lists": (parts.random_base, {"sent": lambda local, _: as_list(trained)(local)}),
    "short lists in long ones": (
        parts.random_base,
        {"shared": as_list(whole), "sent": lambda local, _: as_list(trained)(local)},
    ),
    "whole lists": (parts.random_base, {"shared": as_list(whole)}),
    "a partial result": (parts.random_base, {"released": trained}),
    "whole differences": (parts.random_base, {"sent": difference(whole), "kind": "difference"}),
    "differences": (parts.random_base, {"sent": difference(trained), "kind": "difference"}),
    "mislabelled differences": (parts.random_base, {"sent": difference(trained)}),
    "the head alone": (parts.fixed_base, {"shared": trained}),
    "the head as a list": (parts.fixed_base, {"shared": as_list(trained)}),
    "an adapter": (parts.fixed_adapted, {"shared": get_peft_model_state_dict}),
    "an adapter as a list": (parts.fixed_adapted, {"shared": as_list(get_peft_model_state_dict)}),
    "an adapter in a whole model": (
        parts.adapted,
        {"sent": lambda local, _: get_peft_model_state_dict(local)},
    ),
    "tied tensors sent once": (
        parts.tied,
        {"sent": lambda local, _: trained(local), "released": trained},
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_part_is_read_as_the_whole_model(form):
    factory, options = FORMS[form]
    expected, case = record(factory(), **options), opened(factory)
    assert_close(as_read(case), expected)
    assert failed(case) == []


def frozen_head():
    model = dense()
    model[2].requires_grad_(False)
    return model


def test_clients_that_send_only_what_they_train_are_found_to_leak():
    def first_layer(start, local, client):
        return {name: each for name, each in local.items() if name.startswith("0.")}

    loop = Loop(frozen_head, rounds=2, recorded=first_layer)
    found = loop.audit(loop.record(), only="trajectory")
    assert found.adversaries[3].strongest.auc.low > 0.85
    assert found.problems == []


def test_a_base_that_is_drawn_anew_is_refused_unless_a_file_has_it():
    model = parts.adapted()
    base = {
        f"body.{n}": t for n, t in whole(model.base_model.model.body).items() if "lora" not in n
    }
    save_file({n.replace(".base_layer", ""): t for n, t in base.items()}, "base.safetensors")
    expected = record(model, as_list(get_peft_model_state_dict))
    with pytest.raises(InputError, match=r"draws at random.*model\.base=FILE"):
        opened(parts.adapted)

    case = opened(parts.adapted, model__base="base.safetensors")
    used = [name for name in expected[-1][-1] if "original_module" not in name]
    final = case.rounds[-1].result()
    assert_close([final[name] for name in used], [expected[-1][-1][name] for name in used])
    assert "taken from model.base" in str(case.caveats)
    save_file({"other": torch.ones(1)}, "other.safetensors")
    with pytest.raises(InputError, match="has none of the tensors"):
        opened(parts.adapted, model__base="other.safetensors")


def test_trainable_tensors_that_are_missing_stop_a_pass_until_they_are_declared_frozen():
    record(parts.fixed_base(), trained)
    (problem,) = failed(opened(parts.fixed_and_unfrozen))
    assert problem.cause.startswith("the model trains 0.weight")
    assert failed(opened(parts.fixed_and_unfrozen, training__train_only=["4"])) == []


def test_updates_that_lack_what_the_server_averaged_stop_a_pass():
    record(parts.layers(), sent=lambda local, _: {"0.weight": local[0].weight})
    (problem,) = failed(opened(parts.layers))
    assert (problem.adversaries, "no update does" in problem.cause) == (("server",), True)


def test_a_list_that_could_be_either_of_two_layers_is_refused():
    record(parts.layers(), sent=lambda local, _: [local[2].bias])
    with pytest.raises(InputError, match="fit several parts of the model"):
        opened(parts.layers)


def test_fedbn_is_audited_with_statistics_of_the_attackers_own():
    def kept_at_home(start, local, client):
        return local | {name: each for name, each in start.items() if name.startswith("2.")}

    loop = Loop(with_batch_norm, rounds=2, epochs=3, sent=kept_at_home)
    loop.recorded = lambda start, local, _: [t for n, t in local.items() if n[:2] != "2."]
    found = loop.audit(loop.record(), {"server.auc": 1}, only="loss")
    assert [each.cause for each in found.problems] == [LOCAL_STATISTICS.cause]
    assert found.gate[0].outcome == "not judged"
    assert found.test_accuracy.value > 0.5


@pytest.mark.parametrize("part", [get_peft_model_state_dict, whole])
@pytest.mark.parametrize("form", [lambda part: part, as_list], ids=["by name", "as a list"])
def test_a_job_made_with_peft_is_matched_to_a_model_from_the_hub(part, form):
    from transformers import AutoModelForSequenceClassification

    name = hub_models.bert(folder := Path("bert").absolute())
    base = AutoModelForSequenceClassification.from_pretrained(folder)
    job = get_peft_model(base, LoraConfig(r=2, task_type="SEQ_CLS"))
    record(job, form(part))
    architecture = Architecture(name=name, input_shape=(8,), classes=2, lora=Lora(rank=2))
    final = Conformed(Run.open(Path("run")).rounds(), architecture, {}).rounds[-1].result()
    assert_close(list(map(final.get, sorted(final))), [t for _, t in sorted(trained(job).items())])

    if part is whole:
        base.bert.pooler.dense.weight.data *= 1.01
        record(job, form(part), folder="other")
        with pytest.raises(InputError, match=r"pooler\.dense\.weight is not that of"):
            Conformed(Run.open(Path("other")).rounds(), architecture, {})
