"""A table of predictions under attack. It has the holder's view, less the model's weights."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from scipy import special
from scipy.spatial import KDTree

from cia_cli.base.arrays import Floats, Ints
from cia_cli.base.errors import NotApplicableError
from cia_cli.core.records import Records
from cia_cli.core.stream import held
from cia_cli.data.outputs import Outputs
from cia_cli.data.predictions import LOT, own_margins
from cia_cli.models.layout import Layout
from cia_cli.schema.metrics import Answers
from cia_cli.schema.specs import MembershipAttack, Spec, ViewName
from cia_cli.sources.case import TrainingCase
from cia_cli.sources.run_case import RunCase
from cia_cli.threat.adversary import Grants
from cia_cli.threat.context import ListedSignals, PredictionsContext, listed_model
from cia_cli.threat.runner import checked
from cia_cli.threat.views import View

# Where the next other output lies this many rounding steps away, under 0.2% tie by chance.
_STEPS_APART, _COMPARED = 100, 3
# More rows than this with one output, or any with the highest, only show that the model is certain.
_MOST_COPIES = 50
_LEAST_SHARE = float(np.finfo(float).eps)


@dataclass(frozen=True)
class PredictionsCase(RunCase):
    outputs: Outputs = field(kw_only=True)
    """The audited model's, as the table has them."""
    references: int = field(kw_only=True)
    """How many of the models after the audited one are references. The rest are insiders."""
    labelled: bool = field(kw_only=True)
    offers = ("outputs",)
    knows_inputs: ClassVar[bool] = False
    """Whether the records' inputs were seen, or only what the models said of them."""
    to_get_references: ClassVar[str] = (
        "Add the outputs of a like model that trained on none of the rows, in columns that start "
        "with ref1_."
    )

    @cached_property
    def copies(self) -> Ints:
        """Equal outputs mark copies only where the outputs are too fine to agree by chance."""
        given, labels = self.outputs.given, self.dataset.label_groups
        alone = np.arange(len(given))
        if self.profile.predictions.exact:
            return alone
        rows = np.column_stack([given, labels])
        _, tie, counts = np.unique(rows, axis=0, return_inverse=True, return_counts=True)
        highest = np.sort(given, axis=1)[:, -_COMPARED:]
        distinct, tied = np.unique(highest, axis=0), np.flatnonzero(counts[tie] > 1)
        # The smallest gap is a step of rounding only if it recurs.
        gaps = np.diff(np.unique(highest[:, -1]), append=np.inf)
        step = gaps.min() if np.isclose(gaps, gaps.min(), rtol=0.01, atol=0).sum() > 2 else 0
        steps = np.maximum(step, np.finfo(np.float32).eps * abs(highest[tied, -1]))
        apart = KDTree(distinct).query(highest[tied], k=2)[0][:, 1] > _STEPS_APART * steps
        certain = (highest[tied, -1] == highest.max()) | (counts[tie[tied]] > _MOST_COPIES)
        copied = tied[apart & ~certain]
        alone[copied] = len(given) + tie[copied]
        return alone

    @property
    def answers(self) -> Answers | None:
        """How much the outputs say. None if there are no labels to hold them against."""
        if not self.labelled:
            return None
        return "classes" if self.outputs.form == "classes" else "probabilities"

    @property
    def stated_outputs(self) -> Floats:
        """For the metrics. A probability of 0 costs what it does in scikit-learn's log loss."""
        if self.outputs.form != "probabilities":
            return self.outputs.values
        shares = self.outputs.given.clip(_LEAST_SHARE, 1 - _LEAST_SHARE)
        return np.asarray(special.logit(shares) if self.outputs.of_flags else np.log(shares))

    @cached_property
    def layout(self) -> Layout:
        return Layout((), {}, (), None, None, has_statistics=False)

    @property
    def shadow_count(self) -> int:
        return self.references

    def obstacle(self, view: ViewName) -> str | None:
        return None if view == "model" else "a table of predictions has no rounds"

    def grants(self, spec: Spec) -> Grants:
        if "training_recipe" in spec.granted and not self.shadow_count:
            raise NotApplicableError("There is no usable reference model.", self.to_get_references)
        return TrainingCase.grants(self, spec)

    def attack(self, spec: Spec, candidates: Records, last_round: int | None = None) -> Any:
        cache, seed, grants = self.run.cache, self.profile.attack.seed, self.grants(spec)
        signals = ListedSignals(self.architecture, self.runtime, cache)
        handed = (candidates, grants.own_records, grants.known_members)
        scope = (spec.kind, spec.name, spec.version, self.options(spec), seed)
        context = PredictionsContext(
            view=View("model", held(listed_model(0)), ()),
            signals=signals,
            _attack_seed=seed,
            _cache=cache,
            _cache_scope=(scope, [each.fingerprint for each in handed if each]),
            _grants=grants,
            _references=self.references,
            _models=self.dataset.records.stored.shape[1],
        )
        answer = self.call(spec, context, candidates)
        if not isinstance(spec, MembershipAttack):
            return answer
        return _untied(checked(spec, answer, (len(candidates),)), candidates.fields[LOT].numpy())

    def without_model(self, records: Records) -> Records:
        """The labels, and how hard the reference models find each record."""
        places = range(1, 1 + self.references)
        margins = [own_margins(self.task, records, place, self.labelled) for place in places]
        labels = records.labels if self.labelled else torch.zeros_like(records.labels)
        return Records(torch.stack(margins or [torch.zeros(len(records))], dim=1), labels)

    def as_if_memorised(self, rows: Ints) -> Records:
        """With the best answers that outputs as coarse as the table's could give."""
        records, decimals = self.dataset.records[rows], self.outputs.decimals
        stored, labels = records.stored.clone(), records.labels
        every = self.dataset.records.stored[:, 0]
        if self.task.form.yes_or_no:
            stored[:, 0] = torch.where(labels > 0, every.max(), every.min())
        elif self.task.form.one_class:
            stored[:, 0] = every.min()
            stored[torch.arange(len(rows)), 0, labels] = every.max()
        else:
            stored[:, 0] = labels if decimals is None else labels.round(decimals=decimals)
        return replace(records, stored=stored)


def _untied(scores: Floats, lots: Floats) -> Floats:
    """Equal scores in random order, which is what an attacker does at a threshold among them.

    Trees and rounded outputs tie often. A threshold above a tie would flag none of its members.
    """
    distinct, places = np.unique(scores.clip(-1e300, 1e300), return_inverse=True)
    room = np.append(np.diff(distinct), 1 + abs(distinct[-1]))
    return np.asarray(distinct[places] + lots * room[places] / 1000)
