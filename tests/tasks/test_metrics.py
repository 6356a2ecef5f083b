"""Each task's metrics against scikit-learn or a plain loop, and what their intervals cover."""

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn import metrics as sk

from cia_cli.core.held_out import HeldOut
from cia_cli.core.records import IGNORED, Records
from cia_cli.plugin import Metric, Task
from cia_cli.stats.quality import aucs
from cia_cli.tasks.catalogue import TASKS


def held(outputs, labels, groups=None, **more):
    groups = np.arange(len(labels)) if groups is None else groups
    return HeldOut(torch.as_tensor(outputs).double(), torch.as_tensor(labels), groups, **more)


def values(name, records):
    task = TASKS[name]
    found = task.figures(records)
    assert found.keys() == {each.name for each in task.metrics}
    assert all(each.low <= each.value <= each.high for each in found.values())
    main = found[task.metrics[0].name].value
    assert main == pytest.approx(task.quality(records.outputs, records.labels))
    return {name: each.value for name, each in found.items()}


def classified(rng, people, shares, rows_each=1):
    """A person's rows have one class and much the same outputs."""
    groups = np.arange(people).repeat(rows_each)
    labels = rng.choice(len(shares), people, p=shares)[groups]
    noise = rng.normal(size=(people, len(shares)))[groups]
    noise += 0.3 * rng.normal(size=noise.shape)
    return held(2 * (noise + 2 * np.eye(len(shares))[labels] + np.log(shares) / 2), labels, groups)


@pytest.mark.parametrize("shares", [(0.9, 0.1), (0.5, 0.3, 0.15, 0.05)])
def test_classes(shares):
    records = classified(np.random.default_rng(0), 300, shares)
    true, chances = records.labels.numpy(), records.outputs.softmax(dim=1).numpy()
    said, scores = chances.argmax(axis=1), chances[:, 1] if len(shares) == 2 else chances
    assert values("classification", records) == pytest.approx(
        {
            "accuracy": sk.accuracy_score(true, said),
            "balanced_accuracy": sk.balanced_accuracy_score(true, said),
            "macro_f1": sk.f1_score(true, said, average="macro"),
            "roc_auc": sk.roc_auc_score(true, scores, multi_class="ovr"),
            "log_loss": sk.log_loss(true, chances),
        }
    )


@pytest.mark.parametrize("width", [1, 3])
def test_flags(width):
    rng = np.random.default_rng(0)
    true = rng.random((200, width)) < 0.3
    logits = 2 * true - 1 + rng.normal(size=true.shape)
    columns = list(zip(true.T, logits.T, strict=True))
    assert values("multi-label", held(logits, true.astype("float32"))) == pytest.approx(
        {
            "micro_f1": sk.f1_score(true.ravel(), logits.ravel() > 0),
            "macro_f1": np.mean([sk.f1_score(y, x > 0) for y, x in columns]),
            "exact_match": sk.accuracy_score(true, logits > 0),
            "roc_auc": np.mean([sk.roc_auc_score(y, x) for y, x in columns]),
            "log_loss": sk.log_loss(true.ravel(), 1 / (1 + np.exp(-logits.ravel()))),
        }
    )


def test_errors_of_numbers_are_in_the_labels_own_units():
    rng, spread = np.random.default_rng(0), np.array([1000, 2])
    true = rng.normal(size=(100, 2))
    said = true + rng.normal(size=true.shape) / 2
    found = values("regression", held(said, true, spread=spread))
    assert found["mae"] == pytest.approx(np.abs((said - true) * spread).mean())
    assert found["rmse"] == pytest.approx((np.sqrt(((said - true) ** 2).mean(0)) * spread).mean())


@pytest.mark.parametrize("name", ["language-model", "token-classification", "segmentation"])
def test_tokens_and_pixels(name):
    generator = torch.Generator().manual_seed(0)
    labels = torch.randint(3, (40, 6), generator=generator)
    logits = torch.randn(40, 6, 3, generator=generator) + 2 * torch.eye(3)[labels]
    labels[::2, 4:] = IGNORED
    given, records = logits, Records(torch.zeros(40, 6), labels)
    if name == "segmentation":
        given, records = logits.mT[..., None], Records(records.stored, labels[..., None])
    network = torch.nn.Module()
    network.forward = lambda inputs: given
    with torch.no_grad():
        found = values(name, held(TASKS[name].forward(network, records), records.labels))
    if name == "language-model":
        logits, labels = logits[:, :-1], labels[:, 1:]
    scored = labels != IGNORED
    true, said = labels[scored], logits.argmax(dim=2)[scored]
    losses = torch.nn.functional.cross_entropy(logits.mT, labels, reduction="none")
    expected = {
        **dict.fromkeys(["token_accuracy", "pixel_accuracy"], sk.accuracy_score(true, said)),
        "perplexity": losses[scored].mean().exp(),
        "log_loss": (losses.sum(dim=1) / scored.sum(dim=1)).mean(),
        "exact_match": ((logits.argmax(dim=2) == labels) | ~scored).all(dim=1).float().mean(),
        "mean_iou": sk.jaccard_score(true, said, average="macro"),
        "mean_dice": sk.f1_score(true, said, average="macro"),
    }
    assert found == pytest.approx({key: float(expected[key]) for key in found}, rel=1e-5)


def test_what_is_undefined_is_none():
    one_class = TASKS["classification"].figures(held(np.eye(2)[[0] * 12], [0] * 12))
    assert (one_class["roc_auc"], one_class["accuracy"].value) == (None, 1)
    assert TASKS["regression"].figures(held(np.ones((12, 1)), np.zeros((12, 1))))["r2"] is None


def test_a_rare_class_without_an_error_is_still_unsure():
    labels = np.array([0] * 500 + [1] * 3)
    found = TASKS["classification"].figures(held(np.eye(2)[labels], labels))
    assert found["accuracy"].low > 0.99
    assert max(found[name].low for name in ("balanced_accuracy", "macro_f1", "roc_auc")) < 0.8


def test_the_auc_of_a_rare_class_is_not_trusted_for_being_lucky():
    rng, labels = np.random.default_rng(0), np.arange(200) < 10
    draws = (rng.normal(size=(200, 1)) + 2 * labels[:, None] for _ in range(200))
    found = [aucs(each, labels[:, None], np.arange(200)).mean() for each in draws]
    assert sum(each.low <= stats.norm.cdf(2**0.5) <= each.high for each in found) >= 188


def test_the_intervals_hold_the_truth_where_a_persons_rows_are_alike():
    rng, shares, task = np.random.default_rng(0), (0.6, 0.3, 0.1), TASKS["classification"]
    truth = task.figures(classified(rng, 30_000, shares))
    draws = [task.figures(classified(rng, 80, shares, rows_each=5)) for _ in range(60)]
    for name, figure in truth.items():
        assert sum(each[name].low <= figure.value <= each[name].high for each in draws) >= 54, name
        spread = np.std([each[name].value for each in draws])
        assert np.median([each[name].high - each[name].low for each in draws]) < 8 * spread, name


def test_a_users_task_has_its_quality_its_loss_and_its_own_metrics_by_group():
    class Own(Task):
        more_metrics = (Metric("bias", higher_is_better=False, code=lambda x, y: (x - y).mean()),)

        def losses(self, outputs, labels):
            return (outputs - labels).abs().sum(dim=1)

        def quality(self, outputs, labels):
            return 1 - float(self.losses(outputs, labels).median())

    said = np.random.default_rng(0).normal(size=(30, 1)).repeat(9, axis=0)
    alone, grouped = (
        Own().figures(held(said, 0 * said, groups)) for groups in (None, np.arange(270) // 9)
    )
    assert list(alone) == [each.name for each in Own().metrics] == ["quality", "loss", "bias"]
    assert (alone["loss"].value, alone["bias"].value) == pytest.approx(
        (abs(said).mean(), said.mean())
    )
    widths = [each["bias"].high - each["bias"].low for each in (alone, grouped)]
    assert widths[1] / widths[0] == pytest.approx(3, rel=0.2)
