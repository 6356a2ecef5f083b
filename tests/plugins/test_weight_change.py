"""The holder of a fine-tune has its base too, and so has one update."""

import copy
import shutil
from pathlib import Path

import numpy as np
import peft
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from safetensors.torch import save_file, save_model

import cia_cli
from cia_cli.base.errors import InputError
from tests import hub_models
from tests.handover import sources
from tests.handover.recordings import dense

X, Y = sources.blobs(2100)
MEMBERS, STRANGERS, OUTSIDERS = slice(200), slice(200, 400), slice(400, 1400)
TENTH = {"model.tpr": 0.1}
TEXTS = hub_models.texts(400)
NO_SKILL = {"records.accuracy": 0.005}
"""Nobody can predict random words."""


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A base, and three light epochs from it, of which the last is the release."""
    folder, model = tmp_path_factory.mktemp("tuned"), sources.fitted(dense, X[1400:], Y[1400:], 12)
    x, y = torch.tensor(X[MEMBERS]), torch.tensor(Y[MEMBERS])
    save_model(model, folder / "base.safetensors")
    (folder / "epochs").mkdir()

    def losses(rows):
        return torch.nn.functional.cross_entropy(model(x[rows]), y[rows])

    for epoch, _ in enumerate(hub_models.epochs_of(model, losses, 1e-4, len(y), 3), 8):
        save_model(model, folder / f"epochs/epoch-{epoch}.safetensors")
    save_model(model, folder / "release.safetensors")
    return folder


def audited(folder, members=MEMBERS, outsiders=OUTSIDERS, **more):
    rows = np.r_[members, outsiders]
    given = sources.records(dense, X[rows], Y[rows], len(X[members]))
    usual = {"weights": folder / "release.safetensors", "base": folder / "base.safetensors"}
    usual |= {"only": "loss,weight-change", "fail_above": TENTH}
    return cia_cli.audit(**usual | given | more)


def trial(result, method="weight-change"):
    return next(each for each in result.adversary("model").tried if each.method == method)


def unmet(result):
    return {each.name: each for each in result.unmet("model")}


def test_it_finds_members_that_the_loss_misses_and_needs_none_to_be_known(tuned):
    result = audited(tuned, only=(), quick=True)
    found = trial(result)
    assert found.auc.low > 0.75 > 0.65 > trial(result, "loss").auc.value
    assert found.rates[0].fpr.low <= 0.01
    assert (result.verdict, result.gate[0].outcome) == ("leak", "above")
    assert (result.widest.control.method, result.widest.control.outcome) == (found.method, "found")
    assert "view" not in unmet(result)
    (use,) = (d.plugins[0] for d in result.attacks if d.plugins[0].name == found.method)
    assert [each.name for each in use.side_data] == ["own_records"]
    assert trial(cia_cli.audit(result.run, trust=True, quick=True)) == found


def test_it_is_at_chance_on_members_that_never_trained(tuned):
    result = audited(tuned, STRANGERS)
    assert trial(result).auc.low < 0.5 < trial(result).auc.high
    assert result.verdict == "no evidence"


def test_without_a_base_the_view_is_open_until_the_user_vouches(tuned):
    assert "--base" in unmet(audited(tuned, base=None))["view"].remedy
    private = audited(tuned, vouch="no-base")
    assert [each.method for each in private.widest.tried] == ["loss"]
    assert private.vouched == ["no-base"]


def test_checkpoints_give_the_members_away_without_a_base(tuned):
    result = audited(tuned, base=None, checkpoints=tuned / "epochs", vouch="no-base")
    assert trial(result).auc.low > 0.75
    # The best epoch is released, and the later one is published too.
    best = audited(
        tuned, weights=tuned / "epochs/epoch-9.safetensors", checkpoints=tuned / "epochs"
    )
    assert trial(best).auc.value > trial(result).auc.low


def test_a_checkpoint_that_is_a_pickle_is_refused_and_not_passed_over(tuned):
    shutil.copytree(tuned / "epochs", "epochs")
    torch.save({}, "epochs/epoch-11.pt")
    with pytest.raises(InputError, match="is a pickle"):
        audited(tuned, checkpoints="epochs", out="run")
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("base", "cause"),
    [("other", "did not come from the base"), ("half", "did not come"), ("same", "itself")],
)
def test_a_base_that_does_not_fit_is_refused(tuned, base, cause):
    save_model(dense(), "other")
    save_model(dense(width=80), "half")
    shutil.copy(tuned / "release.safetensors", "same")
    with pytest.raises(InputError, match=cause):
        audited(tuned, base=base, out="run")
    assert not Path("run").exists()


def normed():
    return torch.nn.Sequential(
        *dense(width=800)[:2], torch.nn.LayerNorm(800), torch.nn.Linear(800, 10)
    )


def test_a_new_head_is_read_though_a_little_of_the_base_trained_too():
    torch.manual_seed(0)
    model, x, y = normed(), torch.tensor(X[:100]), torch.tensor(Y[:100])
    save_file({n: t.clone() for n, t in model[:3].state_dict().items()}, "base.safetensors")
    model[0].requires_grad_(False)

    def losses(rows):
        return torch.nn.functional.cross_entropy(model(x[rows]), y[rows])

    list(hub_models.epochs_of(model, losses, 0.01, 100, 1))
    given = sources.weights(model, normed, X[:700], Y[:700], 100)
    assert (
        trial(cia_cli.audit(**given, base="base.safetensors", only="weight-change")).auc.low > 0.8
    )


def test_a_pass_allows_for_an_attacker_with_more_records_of_its_own(tuned):
    def with_few(members, limit):
        how = {"vouch": "model,members", "fail_above": {"model.auc": limit}}
        return audited(tuned, members, slice(400, 1000), only="weight-change,outputs", **how)

    leaking = with_few(MEMBERS, 0.95)
    assert leaking.gate[0].upper_end < 0.95
    assert any("records of its own" in each.cause for each in leaking.unmet("model"))
    assert "more-own-records" in [each.code for each in leaking.caveats]
    private = with_few(STRANGERS, 0.95)
    assert not any("records of its own" in each.cause for each in private.unmet("model"))


def fine_tune(model, folder, rate, classifies=False):
    sides = {"in": TEXTS[:60], "strangers": hub_models.texts(100, 1), "out": TEXTS[60:]}
    for name, side in sides.items():
        sides[name] = side if classifies else side.drop_columns("label")
        pq.write_table(sides[name], folder / f"{name}.parquet")
    return hub_models.fine_tune(model, sides["in"], rate)


def audited_folder(folder, weights, members="in", **more):
    records = {"members": folder / f"{members}.parquet", "non_members": folder / "out.parquet"}
    return cia_cli.audit(weights=folder / weights, **records, only="weight-change", **more)


@pytest.fixture(scope="module")
def adapted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapted")
    hub_models.gpt(folder / "base")
    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(folder / "base")
    lora = peft.LoraConfig(r=8, target_modules="all-linear", fan_in_fan_out=True)
    model = fine_tune(peft.get_peft_model(base, lora), folder, 2e-3)
    model.save_pretrained(folder / "adapter")
    merged = copy.deepcopy(model).merge_and_unload()
    merged.save_pretrained(folder / "merged")
    merged.bfloat16().save_pretrained(folder / "rounded")
    for name in ("merged", "rounded"):
        (folder / name / "README.md").write_text(f"---\nbase_model: {folder / 'base'}\n---\n")
    return folder


@pytest.mark.parametrize("saved", ["adapter", "merged", "rounded"])
def test_an_adapter_is_read_however_it_is_saved(adapted, saved):
    assert trial(audited_folder(adapted, saved, settings=NO_SKILL)).auc.low > 0.85


@pytest.mark.parametrize(
    "options",
    [
        {"init_lora_weights": "pissa"},
        {"modules_to_save": ["lm_head"]},
        {"trainable_token_indices": [5, 6]},
    ],
    ids=str,
)
def test_an_adapter_is_read_whatever_its_start_or_else_trained(adapted, options, monkeypatch):
    monkeypatch.setattr("cia_plugins.updates.weight_change._TALLEST", 200)
    monkeypatch.setattr("cia_plugins.updates.weight_change._SHARE", 0.5)
    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(adapted / "base")
    lora = peft.LoraConfig(target_modules=["attn.c_proj"], fan_in_fan_out=True, r=16, **options)
    model = peft.get_peft_model(base, lora)
    model.peft_config["default"].init_lora_weights = True
    model.save_pretrained("start")
    model.peft_config["default"].init_lora_weights = options.get("init_lora_weights", True)
    start = "start" if "init_lora_weights" in options else None
    model = hub_models.fine_tune(model, TEXTS[:60].drop_columns("label"), 1e-3)
    model.save_pretrained("model", path_initial_model_for_weight_conversion=start)
    assert trial(audited_folder(adapted, Path("model").resolve(), settings=NO_SKILL)).auc.low > 0.8


def test_an_adapters_checkpoints_count_and_are_not_mixed_with_a_merged_release(adapted):
    for release in ("adapter", "merged"):
        shutil.copytree(adapted / release, release)
        shutil.copytree(adapted / "adapter", f"{release}/checkpoint-6")
    result = audited_folder(adapted, Path("adapter").resolve(), settings=NO_SKILL)
    assert "1 checkpoint" in result.settings["recorded from"]
    assert trial(result).auc.low > 0.85
    with pytest.raises(InputError, match="checkpoint-6 and the release"):
        audited_folder(adapted, Path("merged").resolve())


def test_an_adapter_is_at_chance_on_strangers_and_no_vouching_hides_its_change(adapted):
    found = trial(
        audited_folder(adapted, "adapter", "strangers", vouch="no-base", settings=NO_SKILL)
    )
    assert found.auc.low < 0.5 < found.auc.high


def test_rows_that_never_moved_rule_texts_out_though_the_training_cut_them(tmp_path):
    from cia_plugins.updates.embedding_rows import log_ratios

    start = torch.randn(3000, 8, generator=torch.Generator().manual_seed(0))
    tokens = np.random.default_rng(0).integers(3000, size=(400, 24))
    tokens[:, :3] %= 20  # As in a language, a few are common.
    trained = np.unique(tokens[:100, :15])
    end = 0.97 * start
    end[trained] += 0.01

    class Context:
        signals = type("", (), {"embedding": "table", "rows_read": lambda _, rows: np.array(rows)})

    ratios = log_ratios(Context, {"table": start}, {"table": end}, [*tokens[:200]], [*tokens[200:]])
    assert ratios[:100].min() > 0 > ratios[100:].max()


def test_a_text_classifier_gives_its_members_away_and_a_sibling_base_passes_no_gate(tmp_path):
    config = transformers.BertConfig(**hub_models.SMALL, vocab_size=2500, initializer_range=0.1)
    torch.manual_seed(0)
    (base := transformers.BertModel(config)).save_pretrained("base")
    hub_models.tokenizer(pad_token="<unk>").save_pretrained("base")
    model = transformers.AutoModelForSequenceClassification.from_pretrained("base")
    fine_tune(model, tmp_path, 1e-3, classifies=True).save_pretrained("model")
    result = audited_folder(tmp_path, "model", base="base", vouch="model")
    assert trial(result).auc.low > 0.8
    assert not {"model", "view"} & unmet(result).keys()

    shutil.copytree("base", "sibling")
    other = {name: each + 0.01 * torch.randn_like(each) for name, each in base.state_dict().items()}
    save_file(other, "sibling/model.safetensors")
    causes = [each.cause for each in audited_folder(tmp_path, "model", base="sibling").premises]
    assert any("every row of the embedding differs" in each for each in causes)
