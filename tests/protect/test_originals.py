"""A recording or a fine-tune is trained again as it was: its model, its start and its records."""

import shutil
from pathlib import Path

import pyarrow as pa
import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

import cia_cli
from cia_cli.base.errors import InputError
from cia_cli.base.progress import silent
from cia_cli.sources.fine_tune import open_weights
from cia_cli.sources.opening import open_case
from cia_cli.verdict.limits import Limit
from cia_cli.workflows.protect.aims import Aims
from cia_cli.workflows.protect.original import Original
from cia_cli.workflows.protect.space import PARTS, families
from tests import hub_models
from tests.recording import loop
from tests.samples import QUICK, noisy_table, save
from tests.user_models import reference

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ON_MODEL = [Limit.named("model.auc", 0.7)]


@pytest.fixture
def recorded():
    loop.federate(cia_cli.Recorder("recorded"), rounds=2)
    return {
        "model.name": reference("wide"),
        "data.client_column": "site",
        "records.members": str(loop.write("members.csv", range(loop.MEMBERS))),
        "records.non_members": str(loop.write("others.csv", range(loop.MEMBERS, 1200))),
    }


def test_a_recording_is_simulated_with_its_sites_rounds_and_unscaled_records(recorded):
    case = open_case("recorded", None, recorded, silent)
    plan = Original.of(case, [Limit.named("server.tpr", 0.2)]).plan
    assert plan.schedule == [tuple(sorted(loop.SITES))] * 2
    assert plan.truth.member.tolist() == [True] * loop.MEMBERS + [False] * 900
    assert torch.equal(plan.dataset.records.inputs, loop.INPUTS)
    for site in loop.SITES:
        assert {*plan.holdings[site] % 3} == {loop.SITES.index(site)}


def test_a_recording_without_records_or_with_unsound_ones_is_refused(recorded, cia):
    asked = "protect", "recorded", "--limit", "server.tpr=0.2", "--model", recorded["model.name"]
    assert "--members is missing" in cia.refusal(*asked)
    loop.write("others.csv", [*range(100), *range(loop.MEMBERS, 1200)])
    sides = "--members", "members.csv", "--non-members", "others.csv"
    assert "copies of members" in cia.refusal(*asked, *sides, "--client-column", "site")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return hub_models.bert(tmp_path_factory.mktemp("base")).removeprefix("hf:")


def fine_tuned(base, adapter=None):
    table = hub_models.texts(760)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(base)
    model = get_peft_model(model, adapter) if adapter else model
    hub_models.fine_tune(model, table[:160], 0.003, 4).save_pretrained("model")
    hub_models.tokenizer(pad_token="<unk>", model_max_length=16).save_pretrained("model")
    sides = {"records.members": table[:160], "records.non_members": table[160:]}
    return {key: str(save(own, Path(f"{key}.parquet"))) for key, own in sides.items()}


@pytest.mark.parametrize("adapter", [None, LoraConfig(r=4, task_type="SEQ_CLS")])
def test_a_fine_tune_starts_again_from_its_base_and_nothing_of_its_own(base, adapter):
    settings = fine_tuned(base, adapter) | {"model.base": base}
    case = open_weights("model", None, "run", settings, silent)
    shutil.rmtree("model")
    plan, release = Original.of(case, ON_MODEL).plan, case.rounds[-1].result()
    assert (plan.schedule, plan.profile.training.optimiser) == ([("0",)], "adamw")
    public = transformers.AutoModel.from_pretrained(base).state_dict()
    for name, tensor in plan.start.items():
        if name.removeprefix("bert.") in public:
            assert torch.equal(tensor, public[name.removeprefix("bert.")])
        elif "lora_B" in name:
            assert not tensor.any()
        elif "original_module" not in name and tensor.ndim > 1:
            assert not torch.allclose(tensor, release[name], atol=1e-3)


@pytest.mark.slow
def test_a_fine_tune_is_protected_against_the_holder_of_the_model(base):
    settings = fine_tuned(base) | {"model.base": base}
    case = open_weights("model", None, "run", settings, silent)
    with pytest.raises(InputError, match="no adversary server"):
        cia_cli.protect("run", limits={"server.tpr": 0.2})
    plan = Original.of(case, ON_MODEL).plan
    first = families(plan, Aims.of({"model.auc": 0.7}, None, case), {}, {})[0]
    assert [*first.parts] == [
        *("bert.embeddings", "bert.encoder.layer.0", "bert.pooler.dense", "classifier")
    ]
    assert first.settled({PARTS: 2})[1]["training.train_only"] == [*first.parts][2:]

    cheap = {"shadows.count": 2, "membership.prediction.steps": 20}
    ranges = {"defence.dp-sgd.epsilon": (1, 1), "training.local_epochs": (1, 1)}
    found = cia_cli.protect(
        "run", limits={"model.auc": 0.7}, trials=1, ranges=ranges, settings=cheap
    )
    assert found.undefended.leakage["model.auc"].value > 0.7
    assert found.chosen.leakage["model.auc"].high < 0.7
    audit = cia_cli.report(found.chosen.run)
    assert [each.name for each in audit.adversaries if each.tried] == ["model"]
    assert "weight-change" in {each.method for each in audit.widest.tried}


def test_a_fine_tune_whose_base_is_unknown_is_not_trained_on_from_itself(base):
    case = open_weights("model", None, "run", fine_tuned(base), silent)
    with pytest.raises(InputError, match="that it began from"):
        Original.of(case, ON_MODEL)


def test_a_recording_that_began_from_trained_weights_gets_no_epsilon(recorded, monkeypatch):
    # The model is too narrow to show that by itself.
    monkeypatch.setattr("cia_cli.sources.published._looks_trained", lambda *_: True)
    with cia_cli.Recorder("late") as recorder:
        recorder.start_round(model := loop.federate(rounds=2))
        for site in loop.SITES:
            recorder.add_update(site, local := loop.local_model(model, site), count=100)
        recorder.end_round(local)
    original = Original.of(open_case("late", None, recorded, silent), [])
    assert torch.equal(original.plan_in(Path()).start["0.weight"], model[0].weight)
    original.require_private_start(frozenset({"privacy"}))
    with pytest.raises(InputError, match="began from weights of your own"):
        cia_cli.protect("late", limits={"epsilon": 1}, trust=True)

    # The first model has learnt the members, so the attacks refute what the user vouched for.
    profile = original.plan_in(Path()).profile
    private = {"defence.dp-sgd.epsilon": 0.2, "training.learning_rate": 1e-4}
    run = cia_cli.train(profile, settings=private, out="private").run
    found = cia_cli.audit(run, only="loss", fail_above={"epsilon": 1}, vouch="privacy")
    assert found.gate[0].outcome == "not judged"
    assert any("an attack has an AUC" in each.cause for each in found.problems)


def test_a_run_with_dp_sgd_is_searched_from_its_own_recipe_and_keeps_its_delta(data):
    settings = QUICK | {"data.source": str(data), "defence.dp-sgd": {"delta": 1e-8, "noise": 2}}
    case = open_case(cia_cli.train(settings=settings).run, None, None, silent)
    original = Original.of(case, ON_MODEL)
    assert original.plan.profile.training.momentum == 0.9 != case.profile.training.momentum
    aims = Aims.of({"model.auc": 0.9}, None, case)
    family = families(original.plan, aims, {}, original.options)[0]
    point, chosen = family.settled({family.strength: 3})
    assert (chosen["defence.dp-sgd.delta"], "defence.dp-sgd.noise" in chosen) == (1e-8, False)
    assert family.settled(point) == (point, chosen)


def test_the_cap_of_a_record_that_is_there_four_times_is_that_of_four_rows():
    def cap(copies):
        sides = {"source": pa.concat_tables([noisy_table(100)] * copies)}
        sides["non_members"] = noisy_table(200, seed=1)
        given = {
            f"data.{key}": str(save(own, Path(f"{key}.parquet"))) for key, own in sides.items()
        }
        settings = QUICK | given | {"federation.rounds": 1, "defence.dp-sgd.epsilon": 3}
        return cia_cli.train(settings=settings).defences[0].guarantee

    once, often = cap(1), cap(4)
    assert (once.cap_rows, often.cap_rows) == (1, 4)
    assert once.tpr_cap < 0.06 < 0.3 < often.tpr_cap
