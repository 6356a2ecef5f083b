"""No slip in what is handed over may turn a leak into a pass."""

import numpy as np
import pytest
import torch
from opacus import PrivacyEngine
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.handover import recordings as made
from tests.handover.recordings import DEFENCES, MEMBERS, NAMES, Loop, changing

LAX = {"server.tpr": 1}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    loop = Loop()
    run = loop.record(tmp_path_factory.mktemp("plain") / "run")
    return loop, run, loop.audit(run, LAX)


def refusal(audit):
    (judged,) = audit.gate
    assert judged.outcome == "not judged"
    unmet = audit.unmet(judged.figure.partition(".")[0])
    assert unmet[0].cause in judged.reason
    assert all(each.words in audit.warnings for each in unmet)
    return " ".join(each.cause for each in unmet if each.status == "failed")


def test_a_right_recording_gets_no_complaint(plain):
    audit = plain[2]
    assert (audit.problems, audit.gate[0].outcome) == ([], "within")
    assert audit.server.strongest.auc.low > 0.9


@pytest.mark.parametrize(
    ("kind", "slip"),
    [
        ("weights", lambda start, local: 2 * start - local),
        ("weights", lambda start, local: local - start),
        ("weights", lambda start, local: 7 * (start - local)),
        ("gradient", lambda start, local: local - start),
        ("gradient", lambda start, local: local),
    ],
    ids=["wrong sign", "differences", "gradients", "ascents as gradients", "models as gradients"],
)
def test_updates_of_another_kind_are_read_as_what_they_are(plain, kind, slip):
    loop = Loop(kind=kind, recorded=lambda s, local, _: {n: slip(s[n], local[n]) for n in s})
    audit = loop.audit(loop.record())
    assert "Correct the recording" in audit.caveats[0].text
    assert audit.server.strongest.auc.value == pytest.approx(
        plain[2].server.strongest.auc.value, abs=0.005
    )


def from_the_round_before():
    last = {}

    def stale(start, local, client):
        seen, last[client] = last.get(client, start), {n: t.clone() for n, t in local.items()}
        return seen

    return stale


@pytest.mark.parametrize(
    ("slip", "words"),
    [
        (lambda start, local, client: start, "all the same"),
        (from_the_round_before(), "do not point along"),
        (
            lambda s, local, client: {n: 2 * s[n] - local[n] for n in s} if client == 1 else local,
            "Birch have the wrong sign",
        ),
    ],
    ids=["the global model", "stale", "one client reversed"],
)
@pytest.mark.slow
def test_updates_that_cannot_be_corrected_are_named(slip, words):
    loop = Loop(recorded=slip)
    assert words in refusal(loop.audit(loop.record(), LAX))


@pytest.mark.parametrize(
    ("owners", "words"),
    [
        ((np.arange(MEMBERS) + 1) % 3, "match the updates of"),
        (np.random.default_rng(0).integers(3, size=MEMBERS), "in another client's updates"),
    ],
    ids=["off by one", "shuffled"],
)
def test_mixed_up_clients(plain, owners, words):
    loop, run, _ = plain
    assert words in refusal(loop.audit(run, {"server.source": 1}, clients=NAMES[owners]))


@pytest.mark.parametrize("blur", [1e-4, 0.08], ids=["rounded", "compressed"])
def test_near_copies_among_the_non_members(plain, blur):
    (loop, run, _), (inputs, labels) = plain, made.noisy_digits()
    inputs[-60:] = inputs[:60] + blur * np.random.default_rng(0).normal(size=(60, 64))
    labels[-60:] = labels[:60]
    assert "near-copies" in refusal(loop.audit(run, LAX, data=(inputs, labels)))


def test_near_copies_that_were_made_before_the_split(plain):
    (loop, run, _), rng = plain, np.random.default_rng(0)
    rows = rng.permutation(np.repeat(np.arange(300), 4))
    inputs = loop.data[0][rows] + 1e-3 * rng.normal(size=(len(rows), 64)).astype(np.float32)
    audit = loop.audit(run, LAX, data=(inputs, loop.data[1][rows]), only="loss")
    assert "near-copies" in audit.unmet("server", "non-members")[0].cause


def test_a_misspelt_client(plain):
    loop, run, _ = plain
    misspelt = np.array(["Ash", "Birch", "Ceder"])[loop.owners]
    assert "Ceder are left out" in refusal(loop.audit(run, LAX, clients=misspelt))


def test_members_that_never_trained(plain):
    loop, run, _ = plain
    audit = loop.audit(run, LAX, data=[each[MEMBERS:] for each in loop.data])
    assert "nothing ties the members" in refusal(audit)
    assert audit.severity == "unknown"


@pytest.mark.parametrize(
    ("trained", "named", "words"),
    [
        (made.dense, made.with_tanh, "better than the model's tanh"),
        (made.with_tanh, made.dense, "suit tanh better than the model's relu"),
        (made.pooling, made.averaging, "suit max_pool2d better"),
    ],
)
def test_a_model_that_is_not_the_one_that_trained(trained, named, words):
    loop = Loop(trained)
    assert words in refusal(loop.audit(loop.record(), {"model.tpr": 1}, model=named, only="loss"))


@pytest.mark.parametrize("name", DEFENCES)
@pytest.mark.slow
def test_a_defence_passes_only_once_it_is_declared(name):
    loop = Loop(sent=changing(DEFENCES[name]))
    run = loop.record()
    undeclared = loop.audit(run, LAX, vouch="model,members")
    (problem,) = undeclared.problems
    assert (undeclared.gate[0].outcome, "model" in problem.views) == ("not judged", False)
    assert name in problem.advice
    declared = loop.audit(run, LAX, vouch="model,members", settings={f"defence.{name}": {}})
    assert declared.gate[0].outcome == "within"


def test_a_declared_defence_that_the_updates_do_not_show_explains_nothing(plain):
    loop, run, _ = plain
    wrong, declared = [each[MEMBERS:] for each in loop.data], {"defence.dp-sgd.epsilon": 1}
    assert "nothing ties" in refusal(loop.audit(run, LAX, data=wrong, settings=declared))


@pytest.mark.slow
def test_a_declared_compression_excuses_neither_wrong_members_nor_a_wrong_model():
    loop, declared = Loop(sent=changing(DEFENCES["quantisation"])), {"defence.quantisation": {}}
    run, others = loop.record(), [each[MEMBERS:] for each in loop.data]
    assert "nothing ties" in refusal(loop.audit(run, LAX, data=others, settings=declared))
    audit = loop.audit(run, {"model.tpr": 1}, model=made.with_tanh, only="loss", settings=declared)
    assert "better than the model's tanh" in refusal(audit)


class Private(Loop):
    def train(self, local, inputs, labels):
        batches = DataLoader(TensorDataset(inputs, labels), batch_size=30)
        wrapped, steps, batches = PrivacyEngine(accountant="rdp").make_private_with_epsilon(
            module=local,
            optimizer=torch.optim.SGD(local.parameters(), 0.3),
            data_loader=batches,
            target_epsilon=1,
            target_delta=1e-5,
            epochs=self.rounds * self.epochs,
            max_grad_norm=1,
        )
        for x, y in (batch for _ in range(self.epochs) for batch in batches):
            steps.zero_grad()
            nn.functional.cross_entropy(wrapped(x), y).backward()
            steps.step()
        return local.state_dict()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_recording_that_uses_opacus_and_declares_it_passes():
    loop = Private(data=made.noisy_digits(noise=0.1), owners=np.arange(900) % 2, rounds=2, epochs=2)
    how = {"settings": {"defence.dp-sgd.epsilon": 1}, "vouch": "model,members,privacy"}
    audit = loop.audit(loop.record(), {"server.tpr": 0.1, "epsilon": 1}, **how)
    assert ([each.outcome for each in audit.gate], audit.problems) == (["within"] * 2, [])


def test_small_sites_that_are_exposed_beside_a_large_one():
    loop = Loop(owners=np.repeat([0, 1, 2], [40, 40, 520]))
    audit = loop.audit(
        loop.record(), {"server.site-tpr": 0.5, "server.tpr": 0.6}, vouch="model,members"
    )
    sites, mean = audit.gate
    assert (sites.outcome, mean.outcome) == ("above", "within")
    assert audit.server.worst_site.name in ("Ash", "Birch")
    assert f"but {audit.server.worst_site.name} is at" in mean.reason
    assert audit.severity == "critical"
