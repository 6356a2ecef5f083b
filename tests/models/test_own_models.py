from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from torch import nn

from cia_cli import attack_mia, audit, train
from cia_cli.base.references import named_by_user
from cia_cli.core.records import Records
from cia_cli.core.stream import held
from cia_cli.models.architecture import build, choose_architecture, initial_weights
from cia_cli.runs.reader import Run
from cia_cli.signals.backward import Pass, trained_tensors
from cia_cli.signals.gradients import cosines, gradient_norms, losses_and_norms
from cia_cli.signals.passes import Passes
from tests import user_models
from tests.samples import CPU, QUICK, flags, noisy_table, random_records, save
from tests.user_models import reference


def numbers(classes):
    generator = torch.Generator().manual_seed(0)
    return Records(torch.randn(5, 24, generator=generator), torch.arange(5) % classes)


TOKENS = Records(torch.arange(35).view(5, 7) * 5 + 1, torch.arange(5) % 4)
CASES = {
    "resnet18": ("resnet18", random_records(3, (1, 32, 32)), 4),
    "statistics": (reference("WithStatistics"), random_records(5, (1, 8, 8)), 4),
    "tied": (reference("TiedAndFrozen"), numbers(4), 4),
    "transformer": (reference("Transformer"), TOKENS, 4),
    "gru": ("gru", TOKENS, 4),
    "one logit": (reference("one_logit"), numbers(2), 2),
    "logistic": (reference("logistic"), numbers(2), 2),
}


def setting(case):
    name, records, classes = CASES[case]
    shape = tuple(records.stored.shape[1:])
    architecture = choose_architecture(named_by_user(name), shape, classes, vocabulary=200)
    start, *ends = (initial_weights(architecture, seed, CPU) for seed in range(3))
    start |= {name: each + 0.3 for name, each in start.items() if "running_" in name}
    return build(architecture, start, CPU), start, ends, records


@pytest.mark.parametrize("case", CASES)
def test_gradient_signals_equal_plain_autograd(case):
    network, start, ends, records = setting(case)
    trained = {name: each for name, each in network.named_parameters() if each.requires_grad}
    updates = torch.stack(
        [torch.cat([(start[n] - end[n]).flatten() for n in trained]) for end in ends]
    )
    norms, angles = [], []
    for record in records.batches(1):
        loss = nn.functional.cross_entropy(network(record.inputs), record.labels)
        gradients = torch.autograd.grad(loss, list(trained.values()), materialize_grads=True)
        squares = {}
        for name, gradient in zip(trained, gradients, strict=True):
            layer = name.rpartition(".")[0]
            squares[layer] = squares.get(layer, 0) + gradient.double().square().sum()
        norms.append(torch.stack(list(squares.values())).sqrt())
        whole = torch.cat([gradient.flatten() for gradient in gradients])
        angles.append(torch.cosine_similarity(whole[None].double(), updates.double()))

    measured = gradient_norms(Passes.of(network, records, CPU), records)
    torch.testing.assert_close(measured, torch.stack(norms), rtol=2e-3, atol=1e-6)
    measured = cosines(Passes.of(network, records, CPU), records, start, list(map(held, ends)))
    torch.testing.assert_close(measured.double(), torch.stack(angles), rtol=2e-3, atol=1e-6)


def test_only_tensors_with_a_use_outside_their_layer_go_through_autograd():
    network, _, _, records = setting("tied")
    tensors = trained_tensors(network)
    slow = tensors.keys() - Pass(network, tensors, records).by_rule
    assert slow == {"also.weight", "idle.weight", "idle.bias"}
    network, _, _, records = setting("resnet18")
    tensors = trained_tensors(network)
    assert Pass(network, tensors, records).by_rule == list(tensors)


def test_norms_for_clipping_are_of_the_dropout_that_was_drawn():
    network, _, _, records = setting("transformer")
    losses, norms = losses_and_norms(network.train(), records)
    for loss, norm in zip(losses, norms, strict=True):
        gradients = torch.autograd.grad(loss, list(network.parameters()), retain_graph=True)
        assert norm.item() == pytest.approx(nn.utils.get_total_norm(gradients).item(), rel=1e-4)


def test_one_logit_has_the_binary_cross_entropy():
    network, start, _, records = setting("one logit")
    theirs = user_models.one_logit(24)
    theirs.load_state_dict(start)
    binary = nn.functional.binary_cross_entropy_with_logits
    expected = binary(theirs(records.inputs), records.labels.float())
    loss = nn.functional.cross_entropy(network(records.inputs), records.labels)
    torch.testing.assert_close(loss, expected)


@pytest.mark.parametrize("protocol", ["fedavg", "sgd"])
def test_statistics_and_counters_are_trained_and_get_no_noise(protocol):
    settings = {"model.name": reference("WithStatistics"), "federation.protocol": protocol}
    # Clients of 83 records have a last batch of one, and those of 84 take three steps an epoch.
    settings |= {"federation.rounds": 2, "training.batch_size": 41, "federation.partition": "iid"}
    document = train(settings=settings | {"defence.client-noise": {"noise": 0.05}})
    final = Run.open(Path(document.run)).rounds()[-1].result()
    counter = final["features.2.num_batches_tracked"]
    assert (counter.dtype, counter.item()) == (torch.int64, {"fedavg": 30, "sgd": 2}[protocol])
    assert final["head.1.running_var"].min() > 0 < final["head.1.running_mean"].abs().max()
    assert "BatchNorm" in " ".join(document.warnings)
    limits = {"server.auc": 1}
    audited = audit(document.run, only="trajectory,grad", fail_above=limits)
    assert not any(each.failed for each in audited.skipped)
    assert [each.outcome for each in audited.gate] == ["within"]
    unadapted = audit(document.run, only="trajectory-plain,loss", fail_above=limits)
    assert [each.outcome for each in unadapted.gate] == ["not judged"]


@pytest.mark.parametrize("defence", ["client-noise", "dp-sgd"])
def test_tied_weights_stay_tied_and_frozen_ones_frozen(data, defence):
    settings = QUICK | {"data.source": str(data), "model.name": reference("TiedAndFrozen")}
    rounds = Run.open(Path(train(settings=settings | {f"defence.{defence}": {}}).run)).rounds()
    first, last = rounds[0].start(), rounds[-1].result()
    assert torch.equal(last["frozen.weight"], first["frozen.weight"])
    assert torch.equal(last["second.weight"], last["first.weight"])
    assert not torch.equal(last["first.weight"], first["first.weight"])


def test_transformer_on_token_arrays_is_audited():
    rng = np.random.default_rng(0)
    tokens = rng.integers(1, 200, size=(300, 6))
    np.savez("tokens.npz", x=tokens, y=tokens[:, 0] % 2)
    settings = QUICK | {"data.source": "tokens.npz", "model.name": reference("Transformer")}
    document = audit(settings=settings, only="grad,trajectory,embedding")
    assert document.embeddings[0].embedding.recall.value == 1
    assert not any(each.failed for each in document.skipped)


@pytest.mark.slow
def test_resnet18_trains_and_is_audited(cia):
    rng = np.random.default_rng(0)
    np.savez(
        "few.npz", x=rng.integers(256, size=(90, 16, 16, 3), dtype=np.uint8), y=np.arange(90) % 3
    )
    few = ["--data", "few.npz", "--clients", 2, "--rounds", 1, "--local-epochs", 2]
    document = cia.json("audit", "--model", "resnet18", *few, "--only", "trajectory")
    assert document["settings"]["model.name"] == "resnet18"
    assert "The model has BatchNorm" in str(document["warnings"])
    assert document["adversaries"][3]["tried"][0]["method"] == "trajectory"


def test_code_in_a_manifest_is_imported_only_if_named_again_or_trusted(cia, data):
    code = "from pathlib import Path\nfrom tests.user_models import wide\nPath('ran').touch()\n"
    Path("mine.py").write_text(code)
    cia.ok("fl", "train", "--data", data, "--model", "mine.py:wide", *flags(QUICK), "--out", "run")
    Path("mine.py").write_text(code + "print('chatter')")
    Path("ran").unlink()
    attack = ["attack", "mia", "--method", "loss", "--run", "run"]
    resume = ["fl", "train", "--resume", "--out", "run"]
    for command in (attack, resume, ["audit", "run"], ["report", "run"]):
        assert "mine.py:wide, and importing it would run it" in cia.refusal(*command)
    cia.ok("runs")
    assert not Path("ran").exists()
    trusted, named = cia.json(*attack, "--trust"), cia.json(*attack, "--model", "mine.py:wide")
    # The command for a stronger attack repeats the user's own flags.
    assert trusted | {"stronger": None} == named | {"stronger": None}
    assert Path("ran").exists()
    cia.refusal(*attack)


def test_model_whose_code_has_changed_gets_no_figure(cia, memorised_run):
    source = memorised_run.parent / "data.parquet"
    Path("mine.py").write_text("from tests.user_models import wide")
    cia.ok(
        "fl", "train", "--data", source, "--model", "mine.py:wide", "--rounds", 2, "--out", "run"
    )
    changed = "from tests import user_models as u\nfrom torch import nn\n"
    Path("mine.py").write_text(changed + "def wide(): return u.wide().append(nn.Threshold(9, 0))")
    assert "no verdict is given" in cia.refusal("audit", "run", "--trust")
    assert cia("audit", "run", "--trust", "--fail-above", "model.auc=0.9").exit_code == 3


def test_probabilities_give_the_figures_of_their_logits(data):
    aucs = []
    for name, output in (("wide", "logits"), ("with_softmax", "probabilities")):
        own = {"data.source": str(data), "model.name": reference(name), "model.output": output}
        aucs.append(attack_mia("loss", run=train(settings=QUICK | own).run).mia.auc.value)
    assert aucs[1] == pytest.approx(aucs[0], abs=1e-3)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--model", "absent.py:net"], "No such file"),
        (["--model", "no_such_module:net"], "No module named"),
        (["--model", reference("absent")], "has no attribute 'absent'"),
        (["--model", reference("reference")], "missing 1 required positional argument"),
        (["--model", "resnet81"], "Did you mean 'resnet18'"),
        (["--model", reference("WithStatistics")], "on records of shape (24,) failed"),
        (["--model", reference("one_logit")], "answers with 2 classes, and the data has 4"),
        (["--model", reference("with_softmax")], "gives probabilities"),
        (["--model", reference("with_sigmoid")], "gives probabilities"),
        (["--data", reference("Augmented")], "other values each time for record 0"),
        (["--preprocess", reference("jittered")], "other results each time"),
        (["--preprocess", "scale"], "does not name code"),
        (["--model", "gru"], "takes text"),
    ],
)
def test_unusable_code_is_refused_with_its_cause(cia, data, arguments, words):
    assert words in cia.refusal("fl", "train", "--data", data, *arguments)
    assert not Path("runs").exists()


def test_dp_sgd_refuses_batch_norm(cia):
    asked = ["--model", reference("WithStatistics"), "--defence", "dp-sgd"]
    assert "BatchNorm would void it" in cia.refusal("fl", "train", *asked)


def test_logistic_regression_is_audited(tmp_path):
    table = noisy_table()
    table = table.set_column(24, "label", pa.array(table["x0"].to_numpy() > 0))
    own = {
        "data.source": str(save(table, tmp_path / "t.parquet")),
        "model.name": reference("logistic"),
    }
    document = audit(settings=QUICK | own | {"training.local_epochs": 10}, only="trajectory,grad")
    assert document.test_accuracy.value > 0.85
    assert [bool(each.strongest) for each in document.adversaries] == [True] * 4
    # 25 weights hold too little of a rehearsal's records, and the verdict says so.
    assert (document.server.control.outcome, document.verdict) == ("missed", "not tested")
