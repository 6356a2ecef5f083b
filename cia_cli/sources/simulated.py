"""A run that cia trained. Its model and its members are known, since cia saw the training."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from cia_cli.base.errors import InputError
from cia_cli.core.truth import Truth
from cia_cli.data.attached import Attachment, require_alike
from cia_cli.data.dataset import Dataset
from cia_cli.data.named import locate
from cia_cli.federation.plan import Plan
from cia_cli.federation.resumption import secret_of
from cia_cli.models.architecture import as_in
from cia_cli.models.networks import NETWORKS
from cia_cli.runs.reader import Run, training_data
from cia_cli.runs.truth_table import encode_truth, same_truth
from cia_cli.schema.documents.premises import Premise
from cia_cli.schema.manifest import Simulation
from cia_cli.schema.profile import Profile, amended, is_training_key, movable_keys, setting
from cia_cli.signals.checks import outputs_of
from cia_cli.sources import fidelity
from cia_cli.sources.attaching import attached_case
from cia_cli.sources.run_case import RunCase

_COLUMN_KEYS = ("data.label", "data.client_column", "data.group_column")
_MODEL = Premise.of("model", "known", "it was trained by cia")
_MEMBERS = Premise.of("members", "known", "the model was trained on them by cia")


def open_simulated(
    run: Run, simulation: Simulation, settings: Mapping[str, Any], whole: Profile | None
) -> RunCase:
    profile = amended(whole or simulation.profile, settings)
    movable = movable_keys(simulation.profile)
    attaching = bool(profile.records.members or profile.records.non_members)
    for key in settings:
        if key == "task" and setting(profile, key) == setting(simulation.profile, key):
            continue
        if is_training_key(key) and key not in (*movable, *(_COLUMN_KEYS if attaching else ())):
            raise InputError(
                f"'{key}' was fixed when the run was trained.",
                "Give it to `cia fl train` for a new run. The attacker's seed is attack.seed.",
            )
    source = profile.data.source
    if source != simulation.profile.data.source:
        source = locate(source)
    places = {"source": source, "preprocess": profile.data.preprocess}
    trained = profile.model_copy(update={"data": simulation.profile.data.model_copy(update=places)})
    dataset, truth = training_data(run.folder, simulation, trained), run.truth()
    architecture, final = run.manifest.architecture, run.markers[-1].metrics
    assert architecture is not None
    assert final is not None
    moved = {"name": profile.model.name} if "model.name" in movable else {}
    architecture = as_in(profile, dataset.task, architecture.model_copy(update=moved))
    plan = cache(lambda: _plan_again(run, trained, dataset, truth))
    known = _MODEL, _MEMBERS
    case = RunCase(profile, dataset, truth, architecture, plan, run, run.rounds(), final, known)
    runtime = case.runtime
    if architecture.name not in NETWORKS or "task" in movable:
        test = dataset.select(truth.rows("evaluate", "calibrate", member=False))
        model = case.rounds[-1].result()
        outputs_of(architecture, model, test, runtime)
        logits = case.signals.fresh_logits(model, test)
        fidelity.require_as_stored(dataset.task, dataset.task.measure(logits, test.labels), final)
    if not attaching:
        return case
    attachment = Attachment.read(profile)
    labels = replace(dataset.encoding.labels, column=profile.data.label)
    encoding = replace(dataset.encoding, labels=labels)
    inputs = attachment.inputs(encoding.inputs)
    require_alike(inputs, dataset.records, attachment.members.where)
    attached = replace(attachment.dataset(inputs, encoding, dataset.task), words=dataset.words)
    reported = (case.rounds[-1], final.test_accuracy.value)
    own = attached_case(run, attachment, attached, architecture, case.rounds, reported)
    return replace(own, plan=plan)


def _plan_again(run: Run, profile: Profile, dataset: Dataset, truth: Truth) -> Plan:
    secret = secret_of(run.folder, run.manifest)
    plan = Plan.draw(profile, dataset, secret, run.manifest.architecture)
    if not same_truth(encode_truth(plan.truth), encode_truth(truth)):
        raise InputError(
            f"The training of {run.folder} cannot be played again: its seed no longer gives its "
            "split.",
            f"Use the NumPy that trained it ({run.manifest.libraries['numpy']}), or a new run.",
        )
    # A training that is played again must add the noise that it added the first time.
    return plan.as_begun(run.manifest.defences)
