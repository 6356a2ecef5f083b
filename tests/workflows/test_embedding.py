import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch

from cia_cli import attack_embedding, audit, train
from cia_cli.core.records import Records
from cia_cli.data.sources import load_dataset
from cia_cli.federation.plan import Plan
from cia_cli.kinds.streaming import observed
from cia_cli.schema.profile import load_profile
from cia_cli.sources.case import TrainingCase
from cia_cli.tasks.plain import Classification
from cia_cli.threat.adversary import Grants
from cia_cli.threat.observers import Observation, ObserverContext
from cia_plugins.property.rows import used_rows
from cia_plugins.property.words import WordSets
from tests.samples import save


def texts(path, seed=0, rows=300):
    rng = np.random.default_rng(seed)
    words = [
        " ".join(f"w{n}" for n in rng.integers(900, size=rng.integers(3, 8))) for _ in range(rows)
    ]
    return {"data.source": str(save(pa.table({"text": words, "label": np.arange(rows) % 2}), path))}


@pytest.fixture
def small(tmp_path):
    return texts(tmp_path / "texts.parquet") | {"training.batch_size": 16}


def test_half_of_the_candidates_are_members_and_the_table_is_shown(cia, small):
    document = attack_embedding(settings=small)
    assert (document.view, document.embedding.recall.value) == ("participant", 1)
    assert document.member_share == pytest.approx(0.5, abs=0.06)
    assert "Embedding: precision" in cia.ok("attack", "embedding", "--run", document.run).stdout


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"federation.clients": 4, "federation.fraction": 0.5},
        {"training.momentum": 0.9},
        {"defence.weight-decay": {}},
        {"defence.server-noise": {"clip": 0.01, "noise": 0}},
        {"federation.protocol": "fedavg", "defence.server-noise": {"clip": 0.01, "noise": 0}},
        {"defence.random-k": {"keep": 0.3}},
        {"federation.protocol": "fedavg", "federation.clients": 5, "training.momentum": 0.9},
        {"federation.protocol": "fedavg", "defence.weight-decay": {}, "training.local_epochs": 2},
    ],
    ids=str,
)
def test_rows_read_from_the_update_are_the_words_of_the_others_batches(small, settings):
    profile = load_profile("embedding", small | settings | {"federation.rounds": 4})
    plan, before = Plan.draw(profile, load_dataset(profile, Classification())), None
    for round in plan.federation().rounds(plan.start):
        observation = observed(TrainingCase.of_plan(plan), round, before)
        others = [plan.rows(round.number, c) for c in round.participants if c != "0"]
        words = np.setdiff1d(plan.dataset.records.stored[np.concatenate(others)], [0])
        assert used_rows(observation, "embedding.weight")[0].tolist() == words.tolist()
        before = round.start()


@pytest.mark.parametrize(("noise", "low", "high"), [(1e-6, 0.95, 1), (0.05, 0.35, 0.65)])
def test_only_enough_noise_hides_the_words(small, noise, low, high):
    settings = small | {"defence.server-noise": {"noise": noise, "clip": 0.1}}
    assert low <= attack_embedding(settings=settings).embedding.auc.value <= high


def test_padding_is_no_word_even_where_most_texts_have_none(small):
    settings = small | {"data.max_words": 5, "data.vocabulary": 100, "training.learning_rate": 0.1}
    assert attack_embedding(settings=settings).embedding.recall.value == 1


def test_run_that_was_started_with_options_resumes_without_them(small):
    first = attack_embedding(settings=small, out="run")
    assert attack_embedding(out="run", resume=True) == first


def test_it_is_at_chance_on_texts_that_nobody_trained_on(small, tmp_path):
    one, other = (texts(tmp_path / f"{n}.parquet", seed=n)["data.source"] for n in (1, 2))
    own = {"records.site": "1", "records.accuracy": 0.5}
    run = train("embedding", settings=small | {"storage.keep_rounds": "all"}).run
    document = audit(run, members=one, non_members=other, settings=own, only="embedding")
    auc = document.embeddings[0].embedding.auc
    assert auc.low < 0.5 < auc.high


def test_live_stored_and_replayed_rounds_give_the_same_figures(small):
    live = attack_embedding(settings=small | {"storage.keep_rounds": 2})
    shutil.rmtree(Path(live.run, "observed"))
    notes = []
    assert attack_embedding(run=live.run, progress=notes.append) == live
    assert "played again" in str(notes)
    whole = train("embedding", settings=small | {"storage.keep_rounds": "all"}).run
    stored = attack_embedding(run=whole).embedding
    assert (stored.auc, stored.precision) == (live.embedding.auc, live.embedding.precision)


def test_it_joins_the_audit_and_keeps_the_servers_gate_from_passing(small):
    settings = small | {"storage.keep_rounds": "all", "attack.sensitive": ["label"]}
    limits = {"server.auc": 1, "participant.auc": 0.9}
    document = audit(
        profile="embedding", settings=settings, only="embedding,loss,fedmia", fail_above=limits
    )
    participant = document.adversaries[1]
    assert (participant.verdict, participant.strongest.method) == ("leak", "embedding-words")
    assert [each.outcome for each in document.gate] == ["not judged", "above"]
    assert any(hasattr(attack, "attribute") for attack in document.attacks)
    assert "Their texts" in Path(document.report).read_text("utf-8")


@pytest.mark.slow
def test_trajectory_reads_the_embedding_for_the_server_and_its_gate(small):
    settings = small | {"storage.keep_rounds": "all"}
    limits, only = {"server.auc": 1}, "embedding,trajectory"
    document = audit(profile="embedding", settings=settings, only=only, fail_above=limits)
    assert document.adversaries[-1].strongest.auc.low > 0.9
    assert document.gate[0].outcome == "within"


def test_model_without_an_embedding_is_refused_before_training(cia, run):
    assert "has no embedding" in cia.refusal("attack", "embedding", "--data", "digits")
    assert "has no embedding" in cia.refusal("attack", "embedding", "--run", run)
    assert not Path("runs").exists()


@pytest.mark.slow
def test_real_tweets_give_the_precision_of_a_perfect_reading(real_data):
    settings = {"data.source": str(real_data / "airline-tweets.parquet"), "data.label": "sentiment"}
    settings |= {"training.batch_size": 256, "storage.keep_rounds": 1}
    figures = attack_embedding(settings=settings).embedding
    assert (figures.recall.value, figures.precision.value) == (1, pytest.approx(0.70, abs=0.05))


def test_a_texts_score_does_not_depend_on_the_other_candidates():
    """Word 3 is rare, and one candidate repeats it as if it were padding."""
    texts = Records(torch.tensor([[1, 3, 2, 0], [3, 3, 3, 3]]), torch.zeros(2).long())
    own = Grants(own_records=Records(torch.tensor([[1, 0, 0, 0]]), torch.zeros(1).long()))
    table = {"words": torch.ones(5, 2)}

    def first_score(candidates, padding):
        context = ObserverContext(("words",), "words", 0, padding=padding, _grants=own)
        attack = WordSets(context, candidates, None)
        for rows in ([1, 2, 3], [1], [1], [1]):
            result = {"words": table["words"].index_fill(0, torch.tensor(rows), 2)}
            attack.observe(Observation(1, table, 1, result, (), 1))
        return attack.conclude()[0]

    for padding in (0, None):
        assert first_score(texts, padding) == first_score(texts[:1], padding) > 0
