import copy
import csv
import random
import runpy
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

from cia_cli import InputError, audit
from cia_cli.base.progress import silent
from cia_cli.recording.trainer.batches import records_in
from cia_cli.recording.trainer.sample import Row, Sample
from cia_cli.runs.manifest import read_manifest, read_markers
from cia_cli.sources.opening import open_case
from cia_cli.trainer import RecordingCallback
from tests import hub_models
from tests.permissions import read_only

EXAMPLE = Path(__file__).parents[2] / "examples" / "fine_tune.py"
TOKENIZER = hub_models.tokenizer(pad_token="<unk>")
TEXTS = hub_models.texts(400)["text"].to_pylist()
ROWS = [{"text": text, **TOKENIZER(f"{text} <end>")} for text in TEXTS]
TRAIN, HELD_OUT = ROWS[:48], ROWS[48:96]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return hub_models.gpt(tmp_path_factory.mktemp("gpt"), pad_token="<unk>").removeprefix("hf:")


def language_model(base):
    return transformers.AutoModelForCausalLM.from_pretrained(base)


def trainer_of(model, train=TRAIN, held_out=HELD_OUT, collator=None, out="run", **arguments):
    usual = {"num_train_epochs": 1, "per_device_train_batch_size": 16, "save_strategy": "no"}
    usual |= {"use_cpu": True, "disable_tqdm": True, "learning_rate": 1e-3}
    return transformers.Trainer(
        model,
        transformers.TrainingArguments("output", **usual | arguments),
        collator or transformers.DataCollatorForLanguageModeling(TOKENIZER, mlm=False),
        train,
        held_out,
        processing_class=TOKENIZER,
        callbacks=[RecordingCallback(out)] if out else [],
    )


def stored(name="members", column="input_ids"):
    return pq.read_table(f"run/records/{name}.parquet")[column].to_pylist()


def tokens(rows):
    return [row["input_ids"] for row in rows]


def opened(run="run", **settings):
    return open_case(run, None, settings, silent)


def statuses(found):
    return {(each.name, each.status) for each in found.premises}


def test_the_example_is_audited_with_no_flag_and_leaks(base):
    Path("texts.txt").write_text("\n".join(TEXTS[:200]))
    runpy.run_path(str(EXAMPLE))["main"](base, "texts.txt", "run", 3, 1e-2)
    assert Path("run").stat().st_mode & 0o077 == 0
    assert not list(Path("run").rglob("*.bin"))
    assert not Path("run/model/model.safetensors").exists()
    found = audit("run", only=["loss", "weight-change"], riskiest="riskiest.csv")
    assert found.verdict == "leak"
    assert {("model", "known"), ("members", "known")} <= statuses(found)
    assert "weight-change" in {each.method for each in found.adversaries[0].tried}
    assert found.settings["training.learning_rate"] == 1e-2
    with Path("riskiest.csv").open() as file:
        rows = {(int(each["row"]), each["file"]) for each in csv.DictReader(file)}
    assert rows == {(row, "train_dataset") for row in range(100)}


def test_a_model_that_learns_nothing_shows_no_leak(base):
    trainer_of(language_model(base), ROWS[:100], ROWS[100:200], learning_rate=1e-7).train()
    case = opened()
    rows = case.rows("evaluate", "calibrate")
    losses = case.signals.losses(case.rounds[-1].result(), case.dataset.records[rows])
    assert case.chance_of(-losses, rows) > 0.01
    assert {("model", "known"), ("members", "known")} <= statuses(case)


def test_the_training_and_what_follows_it_are_the_same_bit_for_bit(tmp_path):
    start = transformers.AutoModelForMaskedLM.from_pretrained(
        hub_models.bert(tmp_path / "bert", "BertForMaskedLM").removeprefix("hf:")
    )
    masking, ends = hub_models.tokenizer(pad_token="<unk>", mask_token="<system>"), []
    for out in (None, "run"):
        collator = transformers.DataCollatorForLanguageModeling(masking, mlm_probability=0.5)
        trainer = trainer_of(copy.deepcopy(start), collator=collator, out=out, num_train_epochs=2)
        transformers.logging.set_verbosity_error()
        trainer.train()
        drawn = random.random(), np.random.rand(), torch.rand(1).item(), trainer.model.training
        ends.append((trainer.model.state_dict(), *drawn, transformers.logging.get_verbosity()))
    assert all(tensor.equal(ends[1][0][name]) for name, tensor in ends[0][0].items())
    assert ends[0][1:] == ends[1][1:]
    assert "training_step" not in vars(trainer)
    assert (stored(), stored("non-members")) == (tokens(TRAIN), tokens(HELD_OUT))


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(TRAIN)


def test_only_rows_that_trained_are_members_and_none_of_them_is_a_non_member(base):
    sets = {"own": TRAIN[:5], "held out": HELD_OUT}
    trainer_of(language_model(base), Stream(), sets, max_steps=2).train()
    assert stored() == tokens(TRAIN[:32])
    assert stored("non-members") == stored("non-members-held-out") == tokens(HELD_OUT)


def test_the_best_model_is_audited_with_its_checkpoints_after_the_folders_have_gone(base):
    Path("output/checkpoint-99").mkdir(parents=True)
    steps = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 2, "save_steps": 2}
    best = {"load_best_model_at_end": True, "metric_for_best_model": "earliness"}
    trainer = trainer_of(language_model(base), ROWS[100:196], max_steps=4, **steps, **best)
    trainer.compute_metrics = lambda _: {"earliness": -trainer.state.global_step}
    trainer.train()
    shutil.rmtree("output")
    case = opened()
    assert (case.dataset.train_size, len(case.checkpoints)) == (32, 2)
    assert case.base is not None
    released = trainer.model.state_dict()
    assert all(each.equal(released[name]) for name, each in case.rounds[-1].result().items())
    assert {"chosen-by-evaluation", "other-checkpoints"} <= {each.code for each in case.caveats}
    Path("run").rename("moved")
    assert ("members", "known") in statuses(opened("moved"))


def test_pushed_checkpoints_count_and_the_records_are_never_pushed(base):
    saving = {"save_strategy": "steps", "save_steps": 1, "save_total_limit": 1}
    trainer = trainer_of(language_model(base), out="output/run", **saving)
    pushed = []
    trainer.args.push_to_hub, trainer._push_from_checkpoint = True, pushed.append
    trainer.push_to_hub = pytest.fail
    trainer.train()
    assert [each.name for each in Path("output").iterdir()] == ["checkpoint-3"]
    assert len(read_markers(Path("output-run"))) == len(pushed) == 3


def test_padding_on_the_left_to_one_width_is_kept_for_its_positions(base):
    left = hub_models.tokenizer(pad_token="<unk>", padding_side="left")
    rows = [left(text, padding="max_length", max_length=14) for text in TEXTS[:96]]
    trainer_of(language_model(base), rows[:48], rows[48:]).train()
    assert stored() + stored("non-members") == tokens(rows)
    assert ("model", "known") in statuses(opened())


def test_a_base_that_was_changed_in_memory_leaves_the_model_open(base):
    model = language_model(base)
    model.transformer.h[0].mlp.c_proj.weight.data *= -3
    lora = LoraConfig(task_type="CAUSAL_LM", target_modules=["c_attn"], fan_in_fan_out=True)
    trainer_of(get_peft_model(model, lora)).train()
    assert {each.status for each in opened().premises if each.name == "model"} == {"open"}


def test_other_non_members_are_encoded_just_as_the_members_or_refused(base):
    config = transformers.AutoConfig.from_pretrained(base, name_or_path="")
    config.name_or_path = ""
    trainer_of(transformers.GPT2LMHeadModel(config), held_out=None).train()
    with pytest.raises(InputError, match="evaluation set had 0"):
        opened()

    def given(**columns):
        pq.write_table(pa.table(columns), "others.parquet")
        return opened(**{"records.non_members": "others.parquet"})

    with pytest.raises(InputError, match="last token"):
        given(input_ids=[row[:-1] for row in tokens(HELD_OUT)])
    with pytest.raises(InputError, match="cannot be encoded just as the members"):
        given(body=TEXTS[48:96])
    with read_only(Path("run")):
        unremembered = given(text=TEXTS[48:96]).dataset.fingerprint
    case = given(text=TEXTS[48:96])
    assert case.dataset.fingerprint == unremembered
    rows = case.dataset.records[48:].stored.tolist()
    assert [[token for token in row if token] for row in rows] == tokens(HELD_OUT)
    assert case.base is None
    assert len(opened().dataset.records) == 96


def test_a_text_classifier_keeps_its_labels_when_the_trainer_takes_the_loss(tmp_path):
    folder = hub_models.bert(tmp_path / "bert").removeprefix("hf:")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder, num_labels=3)
    rows = [{"text": t, "label": n % 3, **TOKENIZER(t)} for n, t in enumerate(TEXTS[:48])]
    collator = transformers.DataCollatorWithPadding(TOKENIZER)
    trainer_of(model, rows, None, collator, label_smoothing_factor=0.1).train()
    others = {"text": TEXTS[48:96], "label": ["LABEL_0", "LABEL_1", "LABEL_2"] * 16}
    pq.write_table(pa.table(others), "others.parquet")
    case = opened(**{"records.non_members": "others.parquet"})
    assert case.dataset.records.labels.tolist() == [0, 1, 2] * 32
    assert ("model", "known") in statuses(case)


class Pictures(torch.utils.data.Dataset):
    def __init__(self, pixels, transform):
        self.pixels, self.transform = pixels, transform

    def __len__(self):
        return len(self.pixels)

    def __getitem__(self, row):
        return {"pixel_values": self.transform(self.pixels[row]), "label": row % 7}


def test_augmented_pictures_are_stored_as_the_evaluation_sees_them(tmp_path):
    folder = hub_models.vit(tmp_path / "vit").removeprefix("hf:")
    pixels = torch.rand(96, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    train = Pictures(pixels[:48], lambda each: each + torch.rand(1))
    sets = train, Pictures(pixels[48:], torch.neg), transformers.default_data_collator
    for out, steps in (("run", 3), ("short", 2)):
        model = transformers.AutoModelForImageClassification.from_pretrained(folder)
        trainer_of(model, *sets, out, max_steps=steps).train()
    case = opened()
    assert case.dataset.records.stored.equal(-pixels)
    assert ("model", "known") in statuses(case)
    assert case.profile.training.augment == "crop-flip"
    with pytest.raises(InputError, match="holds no training rows"):
        opened("short")


def test_a_failure_is_stored_and_does_not_reach_the_training(base, monkeypatch, caplog):
    monkeypatch.setattr(Sample, "add", lambda *_: 1 / 0)
    trainer = trainer_of(language_model(base))
    assert trainer.train().global_step == 3
    problem = "The rows are not recorded: division by zero."
    assert read_manifest(Path("run")).recording.problems == (problem,)
    assert problem in caplog.text
    assert len(read_markers(Path("run"))) == 1
    with pytest.raises(InputError, match="division by zero"):
        opened()


@pytest.mark.parametrize(
    "batch",
    [
        {
            "input_ids": [[5, 6, 7], [0, 8, 9]],
            "attention_mask": [[1, 1, 1], [0, 1, 1]],
            "labels": [[-100, -100, 7], [-100, 8, 9]],
        },
        {
            "input_ids": [[5, 6, 7], [8, 9, 0]],
            "attention_mask": [[1, 1, 1], [1, 1, 0]],
            "labels": [[-100, -100, 7], [8, 9, -100]],
        },
        {
            "input_ids": [[5, 6, 7, 8, 9, 0, 0]],
            "position_ids": [[0, 1, 2, 0, 1, 0, 1]],
            "labels": [[-100, -100, 7, -100, 9, -100, -100]],
        },
    ],
    ids=["left", "right", "packed"],
)
def test_padding_and_packing_leave_no_mark_on_a_record(batch):
    records = records_in({name: torch.tensor(rows) for name, rows in batch.items()}, "causal")
    found = [(each["input_ids"].tolist(), each["labels"].tolist()) for each in records]
    assert found == [([5, 6, 7], [-100, -100, 7]), ([8, 9], [-100, 9])]


def test_the_sample_is_the_same_for_any_order_epochs_and_processes():
    def sample_of(numbers):
        sample = Sample(100)
        for number in numbers:
            sample.add(Row({"input_ids": np.array([number])}, number))
        return sample

    whole = sample_of(range(1000))
    joined = Sample.joined([sample_of(range(999, 300, -1)), sample_of([*range(500)] * 2)], 100)
    assert joined.rows.keys() == whole.rows.keys()
    assert (len(whole.rows), len(whole.keys), len(joined.keys)) == (100, 1000, 1000)
    assert 400 < np.mean([row.step for row in whole.rows.values()]) < 600


@pytest.mark.parametrize("options", [{"shuffle_dataset": True}, {"packing": True}])
def test_trl_s_own_tokens_and_masks_are_recorded(base, options):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    pairs = [{"prompt": f"{text[:2]} w1", "completion": f" {text} "} for text in TEXTS[:96]]
    pairs[3]["prompt"] = "w1 " * 40
    usual = {"use_cpu": True, "bf16": False, "num_train_epochs": 1, "max_length": 32}
    trl.SFTTrainer(
        language_model(base),
        trl.SFTConfig("output", **usual, **options),
        train_dataset=datasets.Dataset.from_list(pairs[:48]),
        eval_dataset=datasets.Dataset.from_list(pairs[48:]),
        callbacks=[RecordingCallback("run")],
    ).train()
    assert {("model", "known"), ("members", "known")} <= statuses(opened())
    learnt = [[-100, -100, *row] for row in tokens(TRAIN[:3] + TRAIN[4:])]
    assert sorted(stored(column="labels")) == sorted(learnt)
    if "packing" not in options:
        assert Path("run/records/rows.json").read_text() == str([0, 1, 2, *range(4, 48)])
        pq.write_table(pa.Table.from_pylist(pairs[48:]), "others.parquet")
        evaluated = opened().dataset.records
        given = opened(**{"records.non_members": "others.parquet"}).dataset.records
        assert sorted(given.hashes.tolist()) == sorted(evaluated.hashes.tolist())
