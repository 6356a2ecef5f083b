"""`cia audit --predictions`: a table of any model's outputs."""

from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from scipy.special import expit, softmax
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor

from cia_cli import InputError, audit
from cia_cli.base.progress import silent
from cia_cli.core.truth import Truth
from cia_cli.data.dataset import Dataset
from cia_cli.kinds.audit.assessment import Assessment
from cia_cli.kinds.audit.control import control_of_model
from cia_cli.kinds.base import scores_of
from cia_cli.schema.registry import installed
from cia_cli.schema.specs import MembershipAttack
from cia_cli.sources.opening import open_case
from cia_cli.sources.predictions import run_of_predictions
from tests.samples import failed, save
from tests.threat.walk import reachable

SIZE = 800
MEMBER = np.arange(SIZE) < SIZE // 2
NAMES = np.array(["flu", "none", "pox"])
_rng = np.random.default_rng(0)
INPUTS = _rng.normal(size=(3 * SIZE, 6))
CLASSES = (INPUTS[:, :3] + 0.7 * _rng.normal(size=(3 * SIZE, 3))).argmax(axis=1)
LABELS, LOGITS = CLASSES[:SIZE], 2 * INPUTS[:SIZE, :3]
PROBABILITIES, ILL = softmax(LOGITS, axis=1), (LABELS > 0).astype(int)
ODDS = LOGITS[:, 1:].max(axis=1) - LOGITS[:, 0]


@cache
def forest(start):
    """The probabilities of one that trained on as many rows as there are members, from `start`."""
    rows = slice(start, start + SIZE // 2)
    model = RandomForestClassifier(30, random_state=0).fit(INPUTS[rows], CLASSES[rows])
    return model.predict_proba(INPUTS[:SIZE])


def each(prefix, values, names=NAMES):
    return {f"{prefix}{name}": column for name, column in zip(names, values.T, strict=True)}


def table(columns):
    return save(pa.table({"member": MEMBER, "label": NAMES[LABELS], **columns}), Path("t.parquet"))


def opened(columns, **settings):
    return open_case(run_of_predictions(table(columns), None, settings), None, None, silent)


def scores(case, name, member):
    rows = case.rows("evaluate")
    return scores_of(case, installed().find(MembershipAttack, name), rows)[
        case.is_member("evaluate") == member
    ]


def recognised(case, name="loss"):
    """At 5% false alarms."""
    return (scores(case, name, True) > np.quantile(scores(case, name, False), 0.95)).mean()


@pytest.mark.slow
def test_an_overfitted_forest_leaks_most_where_it_trained(cia):
    # Of the members, those of the south did not really train it.
    site = np.where(np.arange(SIZE) % 2, "south", "north")
    model = RandomForestClassifier(30, random_state=0)
    rows = np.flatnonzero(MEMBER & (site == "north"))
    own = model.fit(INPUTS[rows], CLASSES[rows]).predict_proba(INPUTS[:SIZE])
    references = each("ref1_prob_", forest(SIZE)) | each("ref2_prob_", forest(2 * SIZE))
    file = table({"site": site, **each("prob_", own), **references})
    given = ("--client-column", "site", "--out", "run", "--fail-above", "model.tpr=0.05")
    assert cia("audit", "--predictions", file, *given).exit_code == 3
    document = cia.json("report", "run")
    holder, *others = document["adversaries"]
    assert [each["verdict"] for each in others] == ["not tested"] * 3
    assert (holder["verdict"], document["gate"][0]["outcome"]) == ("leak", "above")
    assert set(holder["shown_by"]) == {"loss", "lira", "rmia", "outputs"}
    assert (holder["worst_site"]["name"], holder["control"]["outcome"]) == ("north", "found")
    assert holder["worst_class"]["name"] in NAMES
    assert [p["status"] for p in document["premises"] if p["name"] == "non-members"] == ["shown"]
    assert document["problems"] == []
    assert [each["name"] for each in document["skipped"] if each["why"] == "gap"] == ["prediction"]
    assert "grad" in [each["name"] for each in document["not_applicable"]]
    page = Path(document["report"]).read_text("utf-8")
    assert "Only these outputs were attacked" in page
    assert str(Path.cwd()) not in page


@pytest.mark.slow
def test_a_forest_of_other_records_is_at_chance_and_passes():
    file = table(each("prob_", forest(SIZE)) | each("ref1_prob_", forest(2 * SIZE)))
    settings = {"predictions.exact": True}
    document = audit(
        predictions=file, settings=settings, fail_above={"model.auc": 0.65}, vouch="members"
    )
    trials = document.adversaries[0].tried
    assert (document.verdict, document.severity, len(trials)) == ("no evidence", "none found", 4)
    assert all(trial.auc.low < 0.5 < trial.auc.high for trial in trials)
    assert document.gate[0].outcome == "within"


@pytest.mark.parametrize("hard", [False, True], ids=["at the top", "among hard records"])
def test_a_small_site_that_is_exposed_makes_a_leak_though_the_whole_shows_none(hard):
    rows = np.arange(8000)
    member, small, label = rows < 4000, rows % 4000 < 40, rows % 2
    # The other members do a little worse than the non-members, which evens out the whole.
    right = np.where(member, 0.7, 0.71) + np.random.default_rng(0).uniform(-0.1, 0.1, len(rows))
    right[small & member] = 0.999
    if hard:
        right[small] = np.where(member, 0.6, 0.55)[small] + rows[small] / 1e6
    columns = {"member": member, "label": label, "site": np.where(small, "clinic", "city")}
    columns |= each("prob_", np.abs(np.eye(2)[1 - label] - right[:, None]), (0, 1))
    file = save(pa.table(columns), Path("t.parquet"))
    document = audit(predictions=file, only="loss", settings={"data.client_column": "site"})
    holder = document.adversaries[0]
    assert (document.verdict, holder.strongest.auc.value < 0.5) == ("leak", True)
    assert holder.shown_by == ["worst site" if hard else "loss"]
    assert hard or document.severity == "critical"


def test_classes_alone_pass_no_gate():
    said = np.where(np.arange(SIZE) % 10, LABELS, (LABELS + 1) % 3)
    file = table({"prediction": NAMES[said]})
    document = audit(predictions=file, only="loss", fail_above={"model.auc": 0.9})
    assert (document.verdict, document.severity) == ("not tested", "unknown")
    assert document.adversaries[0].control.outcome == "missed"
    assert "classes alone" in document.gate[0].reason


def test_references_show_more_of_a_forest_than_its_loss():
    case = opened(each("prob_", forest(0)) | each("ref1_prob_", forest(SIZE)))
    assert min(recognised(case, "lira"), recognised(case, "rmia")) > recognised(case) + 0.1


def test_a_regression_forest_leaks_and_one_of_other_records_does_not():
    target = 50 + 9 * INPUTS[:, 0] + 5 * np.random.default_rng(1).normal(size=len(INPUTS))
    for rows, least, most in ((slice(SIZE // 2), 0.9, 1), (slice(SIZE, None), 0, 0.12)):
        model = RandomForestRegressor(3, bootstrap=False).fit(INPUTS[rows], target[rows])
        columns = {"label": target[:SIZE], "prediction": model.predict(INPUTS[:SIZE])}
        case = opened(columns, task="regression")
        assert least <= recognised(case) <= most
        control = control_of_model(Assessment("model", case, (), ()))
        assert (control.outcome, failed(case)) == ("found", [])
    rescaled = columns | {"prediction": (columns["prediction"] - 50) / 10}
    assert "further off" in failed(opened(rescaled, task="regression"))[0].cause


def test_members_of_one_typical_confidence_are_found_though_others_are_surer():
    smoothed = 3 * np.eye(3)[LABELS] + 0.02 * LOGITS
    case = opened(each("logit_", np.where(MEMBER[:, None], smoothed, 2 * LOGITS)))
    assert recognised(case) < 0.1
    assert recognised(case, "outputs") > 0.9


def test_members_that_tie_with_some_non_members_at_the_top_are_still_counted():
    perfect = MEMBER | (np.arange(SIZE) % 8 == 0)
    columns = each("prob_", np.where(perfect[:, None], np.eye(3)[LABELS], PROBABILITIES))
    case = opened(columns)
    # With an eighth of the non-members in the tie, 5% false alarms buy 40% of it.
    assert recognised(case) == pytest.approx(0.4, abs=0.2)
    assert "12% of the non-members have a perfect output" in str(case.premises)
    assert all(each.holds for each in opened(columns, **{"predictions.exact": True}).premises)


@pytest.mark.parametrize(
    "columns",
    [
        each("Probability ", PROBABILITIES[:, ::-1], NAMES[::-1]) | {"price": LABELS},
        each("p", PROBABILITIES, range(3)) | {"prediction": NAMES[LABELS]},
        each("logit_", LOGITS) | {"member": np.where(MEMBER, "Train", "test")},
        each("score_", np.log(PROBABILITIES)),
        {"probs": PROBABILITIES.tolist(), "label": LABELS},
        {"logits": np.c_[LOGITS, np.full(SIZE, -50)].tolist(), "label": LABELS * 1.0},
    ],
)
def test_every_form_of_outputs_gives_the_same_loss(columns):
    expected = -np.log(PROBABILITIES[MEMBER, LABELS[MEMBER]]).mean()
    assert opened(columns).final.loss == pytest.approx(expected)


@pytest.mark.parametrize(
    "columns",
    [{"prob": expit(ODDS)}, {"prob_0": expit(-ODDS)}, {"logit": ODDS}, {"y_pred": expit(ODDS)}],
)
def test_one_number_serves_two_classes(columns):
    expected = -np.log(expit(np.where(ILL, ODDS, -ODDS)))[MEMBER].mean()
    case = opened(columns | {"label": ILL})
    assert (case.final.loss, failed(case)) == (pytest.approx(expected), [])


@pytest.mark.parametrize(
    ("columns", "words"),
    [
        (lambda: each("prob_", forest(0)[:, [1, 0, 2]]), "in another order"),
        (lambda: each("prob_", np.roll(forest(0), 1, axis=0)), "nothing of their labels"),
        (lambda: each("prob_", forest(0)) | {"member": ~MEMBER}, "fits the members worse"),
        (lambda: each("p_", forest(SIZE)) | each("ref1_p_", forest(400)), "ref1 tell members from"),
    ],
)
def test_a_slip_is_named(columns, words):
    case = opened(columns())
    assert [words in problem.cause for problem in failed(case)] == [True]
    assert case.shadow_count == 0


@pytest.mark.parametrize(
    ("columns", "words"),
    [
        ({"age": LABELS}, "no columns with the outputs of the model"),
        (each("prob_", PROBABILITIES[:, :2], NAMES[:2]) | {"pred": NAMES[LABELS]}, "not one for"),
        (each("prob_", 100 * PROBABILITIES), "shares between 0 and 1"),
        ({"prob": PROBABILITIES[:, 0]}, r"1 number\(s\) a record, and there are 3 classes"),
        ({"prob": np.where(MEMBER, 0.5, np.nan), "label": ILL}, "'prob' .* is empty in row 400"),
        ({"prediction": ODDS, "label": ODDS}, "--task regression"),
        ({"member": ["maybe"] * SIZE}, "'maybe' in row 0"),
        ({"member": [1] * SIZE}, "800 members and 0 non-members"),
    ],
)
def test_an_unusable_table_is_refused_and_leaves_no_run(columns, words):
    with pytest.raises(InputError, match=words):
        audit(predictions=table(columns), out="run")
    assert not Path("run").exists()


def with_stranger(name, names=NAMES):
    """The last five non-members get a label that no member has."""
    return np.where(np.arange(SIZE) < SIZE - 5, np.asarray(names)[LABELS], name)


@pytest.mark.parametrize(
    "columns",
    [
        each("prob_", PROBABILITIES) | {"label": with_stranger("mumps")},
        each("logit_", LOGITS, range(3)) | {"label": with_stranger("mumps")},
        {"probs": PROBABILITIES.tolist(), "label": with_stranger(1, (0, 2, 3))},
        each("p", PROBABILITIES, range(3)) | {"label": with_stranger(1, (0, 2, 3))},
        each("prob_", PROBABILITIES, (0, 2, 3)) | {"label": with_stranger(1, (0, 2, 3))},
    ],
)
def test_a_class_that_no_member_has_needs_no_column(columns):
    case = opened(columns)
    assert case.final.loss == pytest.approx(
        -np.log(PROBABILITIES[MEMBER, LABELS[MEMBER]]).mean(), 0.01
    )
    strangers = case.dataset.records[SIZE - 5 :]
    assert (strangers.stored[:, 0].argmin(dim=1) == strangers.labels).all()
    assert (failed(case), case.caveats[0].code) == ([], "unseen-class")


def test_a_reference_may_know_other_rare_classes_than_the_model():
    label = with_stranger("mumps").astype(object)
    label[0] = "gout"
    wide = np.c_[0.99 * PROBABILITIES, np.full(SIZE, 0.01)]
    columns = each("prob_", wide, [*NAMES, "gout"]) | each("ref1_prob_", wide, [*NAMES, "mumps"])
    case = opened(columns | {"label": label})
    lowest = case.dataset.records.stored[0].argmin(dim=1)
    assert [case.dataset.classes[place] for place in lowest] == ["mumps", "gout"]


@pytest.mark.parametrize("spelling", ["Flu", "flu ", "flue"])
def test_a_misspelt_label_is_no_unseen_class(spelling):
    label = np.where(~MEMBER & (LABELS == 0), spelling, NAMES[LABELS])
    with pytest.raises(InputError, match=f"label '{spelling}', and the model has the class 'flu'"):
        opened(each("prob_", PROBABILITIES) | {"label": label})


@pytest.mark.parametrize(("start", "verdict"), [(0, "leak"), (2 * SIZE, "no evidence")])
def test_without_labels_a_leak_shows_and_no_gate_passes(start, verdict):
    columns = {"member": MEMBER, **each("prob_", forest(start)), **each("ref1_prob_", forest(SIZE))}
    file = save(pa.table(columns), Path("t.parquet"))
    document = audit(predictions=file, only="loss", fail_above={"model.auc": 0.99}, vouch="members")
    assert (document.verdict, document.gate[0].outcome) == (verdict, "not judged")
    assert "no labels" in document.unmet("model", "power")[0].cause
    assert (document.test_accuracy.low, document.test_accuracy.high) == (0, 1)
    assert {"no-labels", "nothing-learnt"} & {c.code for c in document.caveats} == {"no-labels"}
    with pytest.raises(InputError, match="no column 'outcome'"):
        audit(predictions=file, settings={"data.label": "outcome"})


def test_options_for_a_model_are_refused(cia):
    file = table(each("prob_", PROBABILITIES))
    assert "'model.name' is for a model" in cia.refusal(
        "audit", "--predictions", file, "--model=mlp"
    )
    assert "An audit is of one model" in cia.refusal("audit", "run", "--predictions", file)


def test_an_attack_gets_no_truth_and_the_order_of_equal_rows_tells_nothing(install):
    handed = []

    def spy(context, candidates, options):
        handed.extend((context, candidates))
        return -np.arange(len(candidates))

    grants = ("own_records", "known_members")
    install(
        MembershipAttack(name="spy", version="1", summary="", paper="", code=spy, grants=grants)
    )
    assert recognised(opened({"prediction": NAMES[LABELS]}), "spy") < 0.15
    assert not [item for item in reachable(handed) if isinstance(item, Truth | Dataset)]
