"""`audit(estimator=...)`: a fitted scikit-learn model, with its clones as references."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.calibration import CalibratedClassifierCV
from sklearn.cluster import KMeans
from sklearn.compose import make_column_transformer
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.naive_bayes import GaussianNB, MultinomialNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeRegressor

from cia_cli import InputError, audit
from cia_cli.base.progress import silent
from cia_cli.kinds.base import scores_of
from cia_cli.schema.registry import installed
from cia_cli.schema.specs import MembershipAttack
from cia_cli.sources.estimator import open_estimator
from cia_cli.sources.estimator_premises import stored_records
from cia_cli.sources.opening import open_case
from cia_cli.stats.intervals import auc
from tests.samples import failed, save

SIZE, FEW = 400, {"shadows.count": 8}
_rng = np.random.default_rng(0)
X = _rng.normal(size=(3 * SIZE, 8))
NOISY = X[:, :3] + 0.7 * _rng.normal(size=(3 * SIZE, 3))
Y = np.array(["flu", "none", "pox"])[NOISY.argmax(axis=1)]
INSIDE, OUTSIDE, ELSEWHERE = (slice(n * SIZE, (n + 1) * SIZE) for n in range(3))


def sides(x=X, y=Y):
    return {"members": (x[INSIDE], y[INSIDE]), "non_members": (x[OUTSIDE], y[OUTSIDE])}


def fitted(model, x=X, y=Y, rows=INSIDE):
    return model.fit(x[rows], y[rows])


def forest():
    return ExtraTreesClassifier(5, min_samples_leaf=2, random_state=0)


def opened(model, members, non_members, **settings):
    return open_estimator(model, members, non_members, None, FEW | settings, silent)


def area(case, name="lira"):
    """On all the records, since which are evaluated follows the last digits of their outputs."""
    roles = "evaluate", "calibrate", "fit", "select"
    scores = scores_of(case, installed().find(MembershipAttack, name), case.rows(*roles))
    return auc(scores[case.is_member(*roles)], scores[~case.is_member(*roles)])


def statuses(premises):
    return {each.name: each.status for each in premises}


def test_an_honest_model_passes_at_once_and_again_from_its_run(cia):
    many = np.random.default_rng(1).normal(size=(2000, 3))
    labels = many[:, 0] + many[:, 1] > many[:, 2]
    given = {
        "members": (many[:800, :2], labels[:800]),
        "non_members": (many[800:, :2], labels[800:]),
    }
    model = LogisticRegression().fit(*given["members"])
    first = audit(estimator=model, **given, settings=FEW, fail_above={"model.tpr": 0.1})
    assert (first.gate[0].outcome, first.unmet("model")) == ("within", []), first.gate[0].reason
    assert statuses(first.premises)["members"] == "known"
    again = cia.json("audit", first.run, "--fail-above", "model.tpr=0.1")
    assert again["premises"] == first.model_dump(mode="json")["premises"]
    assert again["gate"] == first.model_dump(mode="json")["gate"]
    assert cia.json("report", first.run)["verdict"] == first.verdict
    assert "needs the estimator" in cia.refusal("audit", first.run, "--group-column", "x0")


def test_a_model_that_memorised_texts_is_above_and_the_run_keeps_none_of_them():
    words = np.random.default_rng(0).integers(3000, size=(2 * SIZE, 12))
    texts = [
        " ".join([f"topic{y}", *(f"secret{n}" for n in row)])
        for row, y in zip(words, np.roll(Y, 1), strict=False)
    ]
    model = fitted(make_pipeline(CountVectorizer(), MultinomialNB()), texts)
    before = model[-1].feature_count_.copy()
    given = sides(texts) | {"settings": FEW, "fail_above": {"model.tpr": 0.1}}
    result = audit(estimator=model, **given, only="lira")
    assert (result.verdict, result.gate[0].outcome) == ("leak", "above")
    assert (model[-1].feature_count_ == before).all()
    files = (each for each in Path(result.run).rglob("*") if each.is_file())
    assert not [each for each in files if f"secret{words[0, 0]}".encode() in each.read_bytes()]


def test_clones_find_more_than_the_loss_and_nothing_in_a_model_of_other_records():
    case = opened(fitted(forest()), **sides(), **{"shadows.count": 16})
    assert area(case).value > area(case, "loss").value + 0.03
    other = opened(fitted(forest(), rows=ELSEWHERE), **sides())
    assert area(other).low < 0.5 < area(other).high
    assert "members" not in statuses(other.premises)


class Telling(ClassifierMixin, BaseEstimator):
    """Says whether it trained on a record."""

    trainings = []  # noqa: RUF012

    def __init__(self, random_state=None):
        self.random_state = random_state

    def fit(self, x, y):
        self.classes_, self.met_ = np.unique(y), x[:, 0]
        self.trainings.append((self.random_state, frozenset(self.met_)))
        return self

    def decision_function(self, x):
        return np.isin(x[:, 0], self.met_)[:, None] * [9, 0, 0]


def test_no_reference_trained_on_its_record_and_the_lots_ignore_membership():
    def trainings(members, non_members):
        model = Telling().fit(*members)
        Telling.trainings.clear()
        return opened(model, members, non_members), Telling.trainings[:8]

    case, clones = trainings(*sides().values())
    met = case.dataset.records.stored[:, 1:, 0] == 9
    assert (met[:, : case.references].any(), met[:, case.references :].all()) == (False, True)
    assert len({seed for seed, _ in clones}) == 8
    assert all(abs(len(rows) - SIZE) < 50 for _, rows in clones)
    assert trainings(*reversed(sides().values()))[1] == clones


@pytest.mark.parametrize(
    ("model", "x", "y", "task"),
    [
        (DecisionTreeRegressor(), X, NOISY[:, 0], "regression"),
        (DecisionTreeRegressor(), sparse.csr_matrix(X), NOISY, "regression"),
        (forest(), X, (NOISY > 0).astype(int), "multi-label"),
        (
            GridSearchCV(forest(), {"max_depth": [99]}, cv=2),
            X.tolist(),
            Y == "flu",
            "classification",
        ),
    ],
)
def test_each_kind_of_estimator_gets_references_that_show_its_leak(model, x, y, task):
    case = opened(fitted(model, x, y), **sides(x, y))
    assert (case.profile.task, case.references, failed(case)) == (task, 4, [])
    assert area(case).low > 0.65


def test_a_table_gives_its_people_and_clones_meet_rare_categories():
    person = np.arange(2 * SIZE) // 4
    town = np.where(person == 0, "hamlet", np.where(X[: 2 * SIZE, 1] > 0, "east", "west"))
    columns = {"patient_id": person + 70_000, "x": X[: 2 * SIZE, 0], "town": town}
    table = pa.table(columns | {"label": Y[: 2 * SIZE]})
    encoder = make_column_transformer((OneHotEncoder(), ["town"]), (StandardScaler(), ["x"]))
    model = fitted(make_pipeline(encoder, RidgeClassifier()), table.select(["x", "town"]))
    case = opened(model, table[INSIDE], save(table[OUTSIDE], Path("others.parquet")))
    assert (case.references, case.dataset.group_column) == (4, "patient_id")
    assert len(set(open_case(case.run.folder, None, None, silent).units)) == SIZE // 2


@pytest.mark.parametrize(
    ("others", "words"),
    [
        (X[OUTSIDE] + np.eye(8)[7], "differ in source"),
        (np.r_[X[:60], X[OUTSIDE][60:]], "are copies of members"),
        (np.r_[X[:60] + 1e-3, X[OUTSIDE][60:]], "near-copies"),
    ],
)
def test_the_inputs_are_checked_and_later_audits_remember(others, words):
    model, labels = fitted(GaussianNB()), np.r_[Y[:60], Y[OUTSIDE][60:]]
    given = sides() | {"non_members": (others, labels if "cop" in words else Y[OUTSIDE])}
    first = audit(estimator=model, **given, settings=FEW, only="loss", quick=True)
    for result in (first, audit(first.run, only="loss", vouch="non-members")):
        assert words in " ".join(each.cause for each in result.unmet("model", "non-members"))


def test_inputs_that_were_never_checked_or_miss_their_scaling_leave_a_premise_open():
    scaled = X * [9, 1, 0.1, 1, 1, 1, 1, 1] + 1
    case = opened(fitted(LogisticRegression()), **sides(scaled))
    unmet = statuses(audit(case.run.folder, only="loss").unmet("model"))
    assert (unmet["non-members"], "model" in unmet) == ("open", True)


def test_a_model_that_stores_its_records_passes_no_gate():
    model = fitted(make_pipeline(StandardScaler(), KNeighborsClassifier(50)))
    assert opened(model, **sides()).premises[0].words.startswith("KNeighborsClassifier stores")
    (inside,) = stored_records(fitted(CalibratedClassifierCV(SVC(), cv=2)))
    (words,) = stored_records(make_pipeline(CountVectorizer()).fit(["my own words"]))
    assert (inside.cause.split()[0], words.cause.split()[0]) == ("SVC", "CountVectorizer")


class Bare:
    def predict_proba(self, x):
        return np.exp(x[:, :3]) / np.exp(x[:, :3]).sum(axis=1, keepdims=True)


@pytest.mark.parametrize(
    ("model", "given", "words"),
    [
        (Bare, sides(), "cannot be cloned"),
        (
            lambda: fitted(CalibratedClassifierCV(FrozenEstimator(fitted(GaussianNB())))),
            sides(),
            "afresh",
        ),
        (
            lambda: fitted(GaussianNB()),
            {"members": X[INSIDE], "non_members": X[OUTSIDE]},
            "no labels",
        ),
    ],
)
def test_without_clones_the_audit_goes_on_and_says_why(model, given, words):
    case = opened(model(), **given)
    assert (case.references, words in case.caveats[0].text, failed(case)) == (0, True, [])


def test_a_class_that_the_estimator_never_met_is_audited():
    labels = Y.astype(object)
    labels[SIZE : SIZE + 3] = "mumps"
    case = opened(fitted(GaussianNB()), **sides(y=labels))
    assert (case.dataset.classes[-1], case.references, failed(case)) == ("mumps", 4, [])


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"estimator": GaussianNB()}, "not fitted"),
        ({"estimator": KMeans()}, "no classifier or regressor"),
        ({"estimator": "model.pkl"}, "no classifier or regressor"),
        ({"non_members": None}, "non_members is missing"),
        ({"non_members": 7}, "non_members cannot be read"),
        ({"non_members": (X[:, :5], Y)}, "fails on non_members: X has 5 features"),
        ({"non_members": (X, Y[:9])}, "1,200 rows, and y has 9"),
        ({"non_members": (X[:9], Y[:9])}, "9 records"),
        ({"non_members": X}, "not labelled alike"),
        ({"non_members": (X, np.char.upper(Y))}, "label 'FLU', and the model has the class 'flu'"),
        ({"non_members": (X, [None, *Y[1:]])}, "1 labels of non_members are empty"),
        ({"members": (X, NOISY.argmax(axis=1))}, "the estimator's classes are flu, none, pox"),
        ({"model": "mlp"}, "no meaning for an estimator"),
    ],
)
def test_what_cannot_be_audited_is_refused_and_leaves_no_run(changes, words):
    with pytest.raises(InputError, match=words):
        audit(**{"estimator": fitted(GaussianNB()), **sides(), **changes}, out="run")
    assert not Path("run").exists()
