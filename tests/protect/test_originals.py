"""A recording or a fine-tune is trained again as it was: its model, its start and its records."""

import shutil
from pathlib import Path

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
from tests.samples import save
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
