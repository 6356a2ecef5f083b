"""A program written from the docs of 0.1.0, with the plugin user/release_plugin.py.

If a test here fails, the code has broken a program that follows those docs, unless it has corrected
a wrong result, or CHANGELOG.md gives the step that such a program must take.
"""

import csv
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.torch import save_file

import cia_cli
from cia_cli import t2i
from tests.promises.user import tiny_models

DENSE = {"model.name": "tiny_models:dense", "runtime.workers": 0}
SMALL = DENSE | {"federation.clients": 3, "federation.rounds": 2, "training.local_epochs": 1}
PLUGIN = Path(__file__).parent / "user" / "release_plugin.py"
SCORE_COLUMNS = {"record", "member", "owner", "score", "flagged", "guess", "label", "part", "row"}


@pytest.fixture
def plugin():
    assert cia_cli.load_plugin(path=PLUGIN) == []
    modules = (vars(each) for each in list(sys.modules.values()) if hasattr(each, "__dict__"))
    (module,) = (each for each in modules if each.get("__file__") == str(PLUGIN))
    module["calls"].clear()
    return SimpleNamespace(**module)


@pytest.fixture
def defended(plugin):
    settings = SMALL | {"defence.old-clipping.scale": 5, "shadows.count": 2}
    return cia_cli.train("digits", settings=settings, out="run")


def test_a_defence_is_called_at_every_point(plugin, defended):
    assert plugin.calls == {
        *("prepare", "learner", "batches", "backward", "adjust_gradients"),
        *("send", "receive", "release"),
    }
    assert defended.defences[0].guarantee.epsilon == 7
    again = cia_cli.train(out=defended.run, resume=True, trust=True, progress=lambda event: None)
    assert again.rounds == defended.rounds


def test_membership_source_and_chain_attacks(plugin, defended):
    run, events = defended.run, []
    mia = cia_cli.attack_mia(
        "old-model",
        run=run,
        fpr=[0.1, 0.01],
        prior=0.2,
        scores="scores.csv",
        data="digits",
        settings={"membership.old-model.scale": 2},
        progress=events.append,
    )
    assert mia.mia.auc == cia_cli.attack_mia("loss", run=run, fpr=0.1).mia.auc
    assert [point.fpr_target for point in mia.points] == [0.1, 0.01]
    assert (mia.plugins[0].options, mia.member_share) == ({"scale": 2}, 0.2)
    rows = list(csv.DictReader(Path("scores.csv").read_text().splitlines()))
    assert len(rows) == mia.counts.members + mia.counts.non_members
    assert rows[0].keys() >= SCORE_COLUMNS
    assert events

    sia = cia_cli.attack_sia("old-owner", run=run, round=2, curve=True, scores="owners.csv")
    assert [each.round for each in sia.sia.by_round] == [1, 2]
    chain = cia_cli.attack_chain("old-model", "old-owner", method="old-chain", run=run, fpr=0.1)
    built_in = cia_cli.attack_chain("loss", "old-owner", run=run, fpr=0.1)
    assert chain.chain.accuracy == built_in.chain.accuracy
    assert chain.sia.accuracy == sia.sia.accuracy

    with pytest.raises(cia_cli.InputError) as caught:
        cia_cli.attack_mia("old-refusing", run=run)
    assert (caught.value.cause, caught.value.exit_code) == ("The options will not do.", 2)


@pytest.mark.slow
def test_an_audit_with_every_view_and_grant_and_its_report(plugin, defended):
    names = ["model", "own", "known", "shadows", "participant", "aggregate", "server"]
    only = [f"old-{name}" for name in (*names, "owner", "skipped")]
    audit = cia_cli.audit(defended.run, only=only, skip=["loss"], fail_above={"model.auc": 1})
    assert [each.reason for each in audit.skipped if each.failed] == []
    assert "It never applies." in [each.reason for each in audit.skipped]
    assert {trial.method for each in audit.adversaries for trial in each.tried} == set(only[:-2])
    assert audit.server.source.method == "old-owner"
    assert audit.server.strongest.rates[0].beats_chance in (True, False)
    assert (audit.gate[0].outcome, audit.properties, audit.embeddings) == ("not judged", [], [])
    assert "left out lira, rmia, outputs" in audit.gate[0].reason

    report = cia_cli.report(defended.run, out="page.html")
    assert report.model_dump(exclude={"report"}) == audit.model_dump(exclude={"report"})
    assert "old-clipping" in Path(report.report).read_text("utf-8")


def test_an_embedding_attack(plugin):
    settings = DENSE | {"model.name": "tiny_models:Words", "federation.rounds": 6}
    found = cia_cli.attack_embedding("old-words", profile="embedding", settings=settings, out="run")
    assert found.embedding.recall.value == 1
    assert found.embedding.precision.value > 0.5


def test_a_property_attack(plugin):
    settings = DENSE | {"federation.rounds": 20, "attack.warm_up": 2}
    found = cia_cli.attack_property("old-property", profile="property", settings=settings)
    assert [each.round for each in found.property.scores] == list(range(3, 21))
    assert not found.property.comes_in_stretches


def test_a_sweep_with_a_defence_that_narrows_the_view(plugin):
    settings = {"sweep.only": ["old-aggregate"], "sweep.variants.hidden.defence.old-hiding": {}}
    (cell,) = cia_cli.sweep("digits", settings=SMALL | settings, out="sweep").cells
    assert (cell.label, cell.findings.server.name) == ("hidden", "aggregate")
    assert cell.findings.adversaries[3].verdict == "not tested"


@pytest.mark.slow
def test_text_to_image_attacks(plugin):
    sizes = {"members": 8, "calibration_non_members": 8, "steps": 10, "autoencoder_steps": 10}
    bed = t2i.make_testbed(settings={f"testbed.{key}": n for key, n in sizes.items()}, out="bed")
    known, new = Path(bed.testbed, "calibration"), Path(bed.testbed, "evaluation")
    made = t2i.calibrate(
        bed.model,
        known / "non-members",
        members=known / "members",
        methods=["old-denoising", "old-likeness"],
        embedder="pixels",
        settings={"t2i.old-denoising.scale": 2},
        out="calibration",
    )
    assert made.methods[0].options == {"scale": 2}

    picture = next((new / "members").glob("*.png"))
    found = t2i.infer(
        [picture], calibration=made.calibration, method="old-likeness", fpr=0.5, caption="a photo"
    )
    (image,) = found.images
    assert image.verdict == ("member" if image.score >= 0 else "no evidence")
    assert Path(image.contact_sheet).is_file()
    assert Path(image.embedding).is_file()
    assert "fit" in plugin.calls

    judged = t2i.evaluate(
        new / "members",
        new / "non-members",
        calibration=made.calibration,
        methods=["old-denoising"],
        fpr=0.5,
    )
    assert [(each.method, each.fpr_target) for each in judged.methods] == [("old-denoising", 0.5)]


def network():
    """It says whether the first input is above 0, which is the label."""
    model = tiny_models.dense((4,), 2).requires_grad_(False)
    for parameter in model.parameters():
        parameter.zero_()
    model[1].weight[0, 0] = model[3].weight[1, 0] = model[3].weight[0, 1] = 1
    model[1].weight[1, 0] = -1
    return model


def own_records():
    rng = np.random.default_rng(0)
    for name, count in (("members", 200), ("non_members", 200), ("records", 5)):
        inputs = rng.normal(size=(count, 4)).astype("float32")
        np.savez(f"{name}.npz", x=inputs, y=(inputs[:, 0] > 0).astype(int))
    return {name: f"{name}.npz" for name in ("members", "non_members")}


def test_a_recorded_loop_and_a_file_of_weights_are_audited():
    model, code = network(), "tiny_models:dense"
    with cia_cli.Recorder("run", model=code, preprocess=None, budget_gb=1) as recorder:
        recorder.start_round(model)
        recorder.add_update("a", model.state_dict(), count=5, kind="weights", stage="after_defence")
        recorder.add_update(2)
        recorder.end_round(model, accuracy=None)
        recorder.report_accuracy(1)
        recorder.note_problem("A client was late.")
    recorder.close()
    assert (recorder.folder, recorder.problems) == (Path("run").absolute(), ["A client was late."])

    recorded = cia_cli.audit(recorder.folder, model=code, **own_records(), only="loss")
    assert any("A client was late." in warning for warning in recorded.warnings)
    save_file(model.state_dict(), "model.safetensors")
    finished = cia_cli.audit(
        weights="model.safetensors",
        model=code,
        **own_records(),
        records="records.npz",
        scores="p-values.csv",
        only="loss",
    )
    assert finished.adversaries[0].strongest.auc == recorded.adversaries[0].strongest.auc
    assert len(finished.unknown.records) == 5


def test_flower_is_recorded(cia, monkeypatch):
    from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
    from flwr.common import ndarrays_to_parameters
    from flwr.compat.common.recorddict_compat import parameters_to_arrayrecord
    from flwr.server.workflow.constant import MAIN_PARAMS_RECORD
    from flwr.serverapp.strategy import FedAvg
    from flwr.supercore.task_identity import TaskIdentity

    from cia_cli.flower import RecordedStrategy, RecordedWorkflow

    for name in ("_run_id", "_node_id", "_task_id"):
        monkeypatch.setattr(TaskIdentity, name, 1)

    def answers(messages, timeout=None):
        for message in messages:
            content = {"arrays": message.content["arrays"], "m": MetricRecord({"num-examples": 9})}
            yield Message(RecordDict(content), reply_to=message)

    grid = SimpleNamespace(get_node_ids=lambda: [2, 3], send_and_receive=answers)
    arrays, inner = ArrayRecord(network().state_dict()), FedAvg(fraction_evaluate=0)
    strategy = RecordedStrategy(inner, "runs/strategy", model="tiny_models:dense", budget_gb=1)
    assert strategy.start(grid, arrays, num_rounds=2).arrays.keys() == arrays.keys()
    assert (strategy.strategy, strategy.recorder.problems) == (inner, [])

    record = parameters_to_arrayrecord(ndarrays_to_parameters(arrays.to_numpy_ndarrays()), True)
    context, called = Context(1, 1, {}, RecordDict({MAIN_PARAMS_RECORD: record}), {}), []
    with RecordedWorkflow(lambda *given: called.append(given), "runs/workflow") as fit:
        fit(grid, context)
    assert (called, fit.recorder.problems, callable(fit.workflow)) == ([(grid, context)], [], True)
    listed = {Path(each["run"]).name: each["rounds"] for each in cia.json("runs")["runs"]}
    assert listed == {"strategy": 2, "workflow": 1}
