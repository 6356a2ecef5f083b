import csv
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from opacus.accountants import RDPAccountant

from cia_cli import attack_property, audit, sweep, train
from cia_cli.base.progress import silent
from cia_cli.base.settings import dotted
from cia_cli.data.named import generated_text
from cia_cli.models.architecture import build
from cia_cli.schema.profile import load_profile
from cia_cli.schema.specs import PropertyAttack
from cia_cli.sources.opening import open_case
from cia_cli.threat.observers import PropertyEvidence
from tests.samples import CPU, flags, save
from tests.user_models import reference


@pytest.fixture
def small(tmp_path):
    """A property that shifts four inputs, none of which decides the label."""
    rng = np.random.default_rng(0)
    inputs, marked = rng.normal(size=(3000, 24)), rng.random(3000) < 0.4
    inputs[marked, 20:] += 2.5
    labels = inputs[:, :4].argmax(axis=1)
    columns = {
        "label": labels,
        "marked": marked,
        "follows": labels == 0,
        "rare": np.arange(3000) < 9,
    }
    table = pa.table(
        {f"x{n}": x for n, x in enumerate(inputs.T)} | columns | {"same": ["a"] * 3000}
    )
    return {
        "data.source": str(save(table, tmp_path / "marked.parquet")),
        "data.inputs": [f"x{n}" for n in range(24)],
        "data.property": "marked",
        "model.name": reference("narrow"),
        "federation.rounds": 80,
        "storage.keep_rounds": 2,
        "property.property-classifier.trees": 20,
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"property.property-classifier.whiten": False},
        {"scenario.fraction": 0.5},
        {"federation.clients": 4},
        {"scenario.active": 0.7},
        {"federation.protocol": "fedavg", "federation.clients": 3},
    ],
    ids=str,
)
def test_it_finds_a_property_that_has_nothing_to_do_with_the_task(small, settings):
    document = attack_property(settings=small | settings)
    assert document.property.auc.low > 0.7
    assert (document.view, document.property.shared_records) == ("participant", 0)
    assert abs(document.property.correlation) < 0.1
    assert "correlation" not in str(document.warnings)


@pytest.mark.slow
def test_the_probe_finds_among_many_what_the_papers_features_miss(small):
    many = {"federation.clients": 8, "federation.rounds": 40, "model.name": "mlp"}
    many |= {"training.batch_size": 8, "scenario.fraction": 0.25}
    ours = attack_property(settings=small | many)
    plain = attack_property(run=ours.run, settings={"property.property-classifier.whiten": False})
    assert ours.property.auc.low > max(plain.property.auc.value, 0.6)


def test_words_are_read_through_noise_by_their_direction():
    settings = {"data.source": "generated-text", "data.property": "medical", "split.members": 600}
    settings |= {"federation.rounds": 30, "storage.keep_rounds": 1, "training.batch_size": 8}
    found = []
    for noise in (0.002, 1):
        noised = settings | {
            "training.learning_rate": 0.5,
            "defence.server-noise": {"clip": 0.1, "noise": noise},
        }
        document = audit(profile="property", settings=noised, only=["embedding", "property"])
        found.append((document.embeddings[0].embedding.auc, document.properties[0].property.auc))
    assert all(auc.low > 0.6 for auc in found[0])
    assert all(auc.low < 0.5 < auc.high for auc in found[1])


@pytest.mark.slow
def test_it_is_at_chance_over_shuffles(small):
    shuffled = (small | {"scenario.shuffle": True, "seed": seed} for seed in range(10))
    aucs = [
        attack_property(
            settings=each | {"storage.keep_rounds": 1, "federation.rounds": 50}
        ).property.auc.value
        for each in shuffled
    ]
    assert np.mean(aucs) == pytest.approx(0.5, abs=0.07)


@pytest.mark.slow
def test_low_figure_among_many_participants_gets_a_warning(small):
    settings = {"federation.clients": 30, "federation.rounds": 12, "scenario.shuffle": True}
    assert "Do not take a low figure for safety" in str(
        attack_property(settings=small | settings).warnings
    )


def test_active_attacker_makes_the_model_learn_the_property(small):
    """How far apart the last features of records with and without it lie."""
    gaps = []
    for weight in (0, 0.7):
        settings = small | {"scenario.active": weight, "training.learning_rate": 0.1}
        trained = train("property", settings=settings)
        case = open_case(trained.run, None, None, silent)
        body = build(case.architecture, case.rounds[-1].result(), CPU)[:2]
        features, marked = body(case.dataset.records.inputs), case.dataset.has_property
        gaps.append((features[marked].mean(0) - features[~marked].mean(0)).norm().item())
        assert ("active attacker" in str(trained.warnings)) == bool(weight)
    assert gaps[1] > 1.1 * gaps[0]


@pytest.mark.slow
def test_model_averaging_is_judged_against_its_control(small):
    settings = {"federation.protocol": "fedavg", "federation.rounds": 30, "federation.clients": 3}
    document = attack_property(
        settings=small | settings | {"scenario.share": 1, "scenario.fraction": 0.8}
    )
    figures = document.property
    assert figures.mean_score.low > figures.control.mean_score.high
    assert figures.auc == figures.control.auc
    assert Path(figures.control.run).parent == Path(document.run)


@pytest.mark.slow
def test_score_follows_a_schedule_and_is_plotted(cia, small):
    settings = small | {"data.inputs": str(small["data.inputs"]).replace("'", '"')}
    command = ["attack", "property", *flags(settings), "--present", "30-50", "--out", "run"]
    output = cia.ok(*command, "--tsne").stdout
    assert "Present |" in output
    document = cia.json("attack", "property", "--run", "run", "--trust")
    scores = document["property"]["scores"]
    assert [each["round"] for each in scores if each["present"]] == list(range(30, 51))
    assert document["property"]["auc"]["low"] > 0.8
    for name in ("scores", "layers"):
        assert Path(f"run/property-{name}.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_replayed_rounds_give_the_live_figures(small):
    settings = {"scenario.active": 0.5, "defence.dropout": {}, "federation.rounds": 20}
    live = attack_property(settings=small | settings)
    shutil.rmtree(Path(live.run, "observed"))
    assert attack_property(run=live.run) == live


def test_property_that_follows_the_label_gets_a_warning_with_the_correlation(small):
    document = attack_property(settings=small | {"data.property": "follows"})
    assert "follows the label, with a correlation of 1.00" in str(document.warnings)
    assert document.property.label_only_auc.value == 1


def test_telling_words_are_those_of_the_topic():
    settings = {"data.source": "generated-text", "data.property": "medical"}
    figures = attack_property(
        settings=settings | {"federation.rounds": 30, "storage.keep_rounds": 1}
    ).property
    others = {
        w for row in generated_text().to_pylist() if not row["medical"] for w in row["text"].split()
    }
    assert figures.auc.low > 0.6
    assert not {each.word for each in figures.words[:6]} & others


@pytest.mark.parametrize(
    ("asked", "words"),
    [
        ([], "property to infer is missing"),
        (["--property", "markd"], "no column 'markd'. Did you mean 'marked'"),
        (["--property", "same"], "is constant"),
        (["--property", "rare"], "too rare: 9 of 3,000"),
        (["--property", "label"], "not one of true and false"),
        (["--property", "label=7"], "No record has '7'"),
        (["--property", "marked", "--clients", 1], "an attacker and a target"),
        (["--property", "marked", "--present", "1-4"], "none of the rounds that are scored"),
        (["--property", "marked", "--present", "9-3"], "first round and then its last"),
    ],
)
def test_unusable_property_is_refused_with_its_cause(cia, small, asked, words):
    message = cia.refusal("attack", "property", "--data", small["data.source"], *asked)
    assert words in " ".join(message.split())
    assert not Path("runs").exists()


@pytest.mark.slow
def test_it_joins_the_audit_its_gate_and_its_report(small):
    limits = {"participant.property": 0.6}
    document = audit(profile="property", settings=small, only="property", fail_above=limits)
    assert (document.verdict, document.gate[0].outcome) == ("leak", "above")
    assert document.adversaries[1].shown_by == ["property property-classifier"]
    assert "gives away a property" in Path(document.report).read_text("utf-8")


def test_attack_is_handed_nothing_of_the_targets(small, install):
    seen = {}

    class Spy:
        def __init__(self, context, options):
            seen["context"], self.rounds = context, 0

        def observe(self, observation):
            self.rounds += 1

        def conclude(self):
            return PropertyEvidence(np.full(self.rounds, 0.5))

    install(PropertyAttack(name="spy", version="1", summary="", paper="", code=Spy))
    document = attack_property("spy", settings=small | {"seed": 123456})
    context = seen["context"]
    assert len(context.own_data) == document.property.attacker.records
    assert (context._federation.schedule, context._federation.seed == 123456) == ((), False)
    assert document.property.auc.value == 0.5


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["partial-sharing", "small-vocabulary", "dropout", "participant-dp"]
)
def test_sweeps_of_the_papers_defences_run(name):
    profile = load_profile(name, {})
    settings = {"data.source": "generated-text", "data.label": "label", "data.property": "medical"}
    last = {f"sweep.grid.{key}": values[-1:] for key, values in dotted(profile.sweep.grid).items()}
    document = sweep(
        name, settings=settings | last | {"federation.rounds": 8, "split.members": 300}
    )
    rows = list(csv.DictReader(Path(document.csv).read_text().splitlines()))
    assert {row["attack"] for row in rows} == {"property-classifier", "embedding-words"}
    assert rows[0]["property_auc"]


def test_epsilon_that_the_participant_dp_profile_states():
    profile, epsilons = load_profile("participant-dp", {}), []
    for noise in profile.sweep.grid["defence"]["server-noise"]["noise"][-2:]:
        accountant = RDPAccountant()
        accountant.history = [(noise, 1, profile.federation.rounds)]
        epsilons.append(accountant.get_epsilon(1e-5, alphas=[1.01, 1.1, 1.3, 1.5, 2]))
    assert epsilons[0] > 1000
    assert epsilons[1] == pytest.approx(200, rel=0.05)
