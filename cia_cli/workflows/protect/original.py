"""The training that a search starts from: a profile that trains the user's model again."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, get_args

import safetensors.torch

from cia_cli.base.errors import InputError
from cia_cli.base.files import write_atomically
from cia_cli.base.references import is_on_hub
from cia_cli.checks.privacy import doubt_of_start
from cia_cli.core.weights import Weights
from cia_cli.data.dataset import Dataset
from cia_cli.data.named import locate
from cia_cli.data.sources import load_dataset
from cia_cli.federation.adapting import replaced_by
from cia_cli.federation.plan import Plan
from cia_cli.reports.figures import metric
from cia_cli.schema.documents.premises import ON_ROUNDS, Fact
from cia_cli.schema.documents.protect import SearchTrial
from cia_cli.schema.profile import (
    FederationOptions,
    PluginOptions,
    Profile,
    RecordsOptions,
    amended,
    load_profile,
    with_data,
)
from cia_cli.schema.registry import installed
from cia_cli.schema.specs import Defence, ViewName
from cia_cli.sources.published import FIRST_RECORDED, require_fitting_base
from cia_cli.sources.run_case import RunCase
from cia_cli.verdict.limits import Limit
from cia_cli.verdict.premises import settled

_START = "start.safetensors"
# The members count as a sample of the clients' records where those are this many times as many.
_MOST_OF = 1.2
_USUAL_EPOCHS = 3
"""Of a fine-tune that does not say how it was trained. It is the default of transformers."""


@dataclass(frozen=True)
class Original:
    plan: Plan
    """Without the defences that the search tries. Others, such as secure aggregation, stay."""
    given: RunCase
    """What the user handed over."""
    options: PluginOptions
    """What the user has set for the defences that the search tries, such as a delta."""

    @classmethod
    def of(
        cls, case: RunCase, limits: Sequence[Limit], options: Mapping[str, Any] | None = None
    ) -> "Original":
        require_trainable(case)
        profile = _before_adapting(case) if case.plan else _like_recorded(case)
        profile = with_data(profile, source=locate(profile.data.source))
        kept = amended(profile, options or {}).defence
        profile = _for_search(profile, limits)
        dataset = case.plan().dataset if case.plan else load_dataset(profile, case.task)
        plan = Plan.draw(profile, dataset, stored=case.architecture)
        if profile.model.name == "auto":  # It may name another network by now.
            plan = replace(plan, profile=amended(profile, {"model.name": plan.architecture.name}))
        original = cls(plan, case, kept)
        if not case.plan:
            _require_same(case, dataset, plan.start | (original._start or {}))
        _require_views(plan, limits)
        return original

    @property
    def identity(self) -> object:
        """All that decides the trials' figures."""
        profile = self.plan.profile.model_dump(mode="json", exclude={"runtime"})
        return profile, self.plan.dataset.fingerprint, self._start, self.options

    def require_private_start(self, vouched: frozenset[Fact]) -> None:
        """For a limit on epsilon, which no confirmation could pass otherwise."""
        own = {"model.base": f"/{_START}"} if self._start else {}
        if doubt := doubt_of_start(amended(self.plan.profile, own)):
            (answer,) = (p for p in settled([doubt], ["model"], vouched) if p.name == "privacy")
            if not answer.holds:
                raise InputError(f"No epsilon can be shown: {doubt.cause}.", answer.remedy or "")

    def plan_in(self, folder: Path) -> Plan:
        """If only the run has the weights that it began from, they go into the `folder`."""
        if self._start is None:
            return self.plan
        tensors = {name: tensor.contiguous().clone() for name, tensor in self._start.items()}
        write_atomically(folder / _START, safetensors.torch.save(tensors))
        base = {"model.base": str((folder / _START).resolve())}
        return replace(self.plan, profile=amended(self.plan.profile, base))

    def doubts(self, undefended: SearchTrial | None) -> Iterator[str]:
        """Where the simulation is unlike the training that was handed over."""
        case, name = self.given, self.given.task.metrics[0].name
        if case.plan:
            return
        if not case.recipe.declared:
            yield (
                "The run does not say how it was trained, so the search began from a usual "
                "recipe. --set training.KEY=VALUE gives yours."
            )
        theirs, ours = case.final.test_accuracy, undefended and undefended.metrics.get(name)
        if ours and (ours.high < theirs.low or ours.low > theirs.high):
            yield (
                f"Without a defence, the simulation's {name} is {metric(name, ours, False)}, and "
                f"your model's is {metric(name, theirs, False)}. Yours may also leak otherwise."
            )
        if (total := sum(case.sizes.values())) > _MOST_OF * (members := len(self.plan.members)):
            yield (
                f"The simulation has your {members:,} members, and the clients reported "
                f"{total:,.0f} records. With more records, the same epsilon needs less noise."
            )
        if not (case.is_finished or case.profile.data.client_column or case.profile.records.site):
            yield "The members were dealt out evenly. --client-column gives each client its own."
        if case.checkpoints:
            yield "Only the final model was audited, so publish no checkpoint of the new training."
        yield "The confirmation is of a simulation. Audit your own training once it has changed."

    @cached_property
    def _start(self) -> Weights | None:
        base = self.given.base
        is_own = base and base.name == FIRST_RECORDED and not self.given.plan
        return base.weights() if base and is_own else None


def require_trainable(case: RunCase) -> None:
    """Refuses a run whose training cia cannot repeat."""
    profile = case.profile
    if "weights" not in case.offers:
        raise InputError(
            f"{case.run.folder} holds a model's outputs, and no model that cia could train.",
            "Give a simulated run, a recording or a fine-tune. To search with cia's own network "
            "for your table, first run: cia audit --data FILE --label COLUMN",
        )
    if case.plan and profile.records.members:
        raise InputError(
            "A simulated run is searched on its own data.", "Leave out --members and --non-members."
        )
    if case.plan:
        return
    require_fitting_base(case)
    if profile.model.saved and not is_on_hub(profile.model.base or ""):
        raise InputError(
            "To train this model again, cia needs the model of transformers that it began from.",
            "Name it with --base hf:ID or --base FOLDER.",
        )
    if not (case.is_finished or case.truth.clients):
        raise InputError(
            "The recording does not say who its clients are, and their sizes decide the noise.",
            "Name each member's client with --client-column.",
        )


def is_searched(key: str) -> bool:
    """Whether a setting belongs to a defence that the search tries."""
    return any(key.startswith(f"defence.{name}.") for name in _searched())


def _searched() -> set[str]:
    return {name for name, spec in installed().of_kind(Defence).items() if spec.search}


def _before_adapting(case: RunCase) -> Profile:
    """A recipe that was made to suit a defence does badly without it."""
    return amended(case.profile, replaced_by(case.run.manifest.defences))


def _for_search(profile: Profile, limits: Sequence[Limit]) -> Profile:
    searched = _searched()
    defences = {name: own for name, own in profile.defence.items() if name not in searched}
    changed = {"defence": defences, "records": RecordsOptions(), "description": "", "repeat": 0}
    profile = profile.model_copy(update=changed)
    if all(each.adversary not in ON_ROUNDS or each.field == "property" for each in limits):
        return profile
    # No gate passes unless all that its adversary sees is attacked.
    whole = {"storage.keep_rounds": "all", "storage.keep_updates": "all"}
    return amended(profile, whole | {"attack.participant": None})


def _require_views(plan: Plan, limits: Sequence[Limit]) -> None:
    views = get_args(ViewName)
    widest = min((use.view for use in plan.defences.uses), key=views.index, default="server")
    widest = "model" if plan.profile.federation.protocol == "central" else widest
    for limit in (each for each in limits if each.adversary):
        is_alone = limit.adversary == "participant" and len(plan.truth.clients) == 1
        if is_alone or views.index(limit.adversary) > views.index(widest):
            raise InputError(
                f"This training has no adversary {limit.adversary} to measure {limit.name} on.",
                f"Give --limit {widest}.{limit.name.partition('.')[2]}={limit.value:g}.",
            )


def _like_recorded(case: RunCase) -> Profile:
    """A simulation on the user's own members and non-members, read as the model reads them."""
    profile, records = case.profile, case.profile.records
    assert records.members
    assert records.non_members
    data = {"source": locate(records.members), "non_members": locate(records.non_members)}
    classes = {"classes": list(case.dataset.classes)} if case.task.form.one_class else {}
    profile = with_data(profile, **data, **classes)
    changed: dict[str, Any] = {"federation": _federation(case)}
    if not case.is_finished and case.obstacle("server"):
        specs = installed().of_kind(Defence).values()
        hiding = next(spec.name for spec in specs if spec.view == "aggregate")
        changed["defence"] = profile.defence | {hiding: {}}
    if case.is_finished and case.base and not case.recipe.declared:
        usual = load_profile("lora" if case.architecture.has_adapter else "fine-tune", {}).training
        changed["training"] = usual.model_copy(update={"local_epochs": _USUAL_EPOCHS})
    return profile.model_copy(update=changed)


def _federation(case: RunCase) -> FederationOptions:
    if case.is_finished:
        return FederationOptions(protocol="central")
    markers, clients = case.run.markers, max(len(case.truth.clients), 1)
    present = sum(len(marker.participants) for marker in markers) / len(markers)
    return FederationOptions(
        clients=1 if case.profile.records.site else clients,
        partition="column" if case.profile.data.client_column else "iid",
        fraction=min(present / clients, 1) or 1,
        rounds=case.run.last_round,
    )


def _require_same(case: RunCase, dataset: Dataset, start: Weights) -> None:
    if dataset.records.fingerprint != case.dataset.records[: len(dataset.records)].fingerprint:
        raise InputError(
            "For a training, cia would read the records otherwise than it did for the audit.",
            "Audit the model again with --members and --non-members, and search from that run.",
        )
    final, trained = case.rounds[-1].result(), case.layout.trained
    if other := [n for n in trained if n not in start or start[n].shape != final[n].shape]:
        raise InputError(
            f"Made anew for these records, the model has another shape in {other[0]}.",
            "Give --model a factory without arguments that makes it as it was trained.",
        )
    if all(start[name].equal(final[name].to(start[name].dtype)) for name in trained):
        raise InputError(
            "The model's code loads the trained weights, which already hold the members.",
            "Name a factory that makes the model as it was before the training.",
        )
