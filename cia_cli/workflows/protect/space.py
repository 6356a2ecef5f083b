"""What a search may vary, for each defence, and the training that a point of that space means."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, get_args

from optuna.distributions import FloatDistribution, IntDistribution

from cia_cli.base.errors import InputError, unknown_name
from cia_cli.base.progress import silent
from cia_cli.federation.adapting import adapted
from cia_cli.federation.plan import Plan
from cia_cli.schema.documents.defences import Guarantee
from cia_cli.schema.profile import PluginOptions, load_profile, options_for, setting
from cia_cli.schema.registry import installed
from cia_cli.schema.specs import Defence, Search, ViewName
from cia_cli.training.defences import Defences
from cia_cli.workflows.protect.aims import Aims

Point = dict[str, float]
Span = FloatDistribution | IntDistribution
Ranges = Mapping[str, tuple[float, float]]

RATE, PARTS = "rate", "parts"
"""A factor on the learning rate that suits the rest, and how many of the last parts train."""
_LEARNING_RATE, _MOMENTUM = "training.learning_rate", "training.momentum"
_BLOCK = re.compile(r".*?\.\d+(?=\.)|(?:[^.]*\.)?embeddings(?=\.)|.*(?=\.)|.*")


@dataclass(frozen=True)
class Family:
    """One defence, with the recipes that it is tried under."""

    spec: Defence
    search: Search
    original: Plan
    ranges: Ranges
    most_epsilon: float | None
    options: Mapping[str, Any]
    """The user's own, for those of the defence's options that are not searched."""

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def strength(self) -> str:
        return f"defence.{self.name}.{self.search.strength}"

    @property
    def ends(self) -> tuple[float, float]:
        """The strongest and the weakest value of the `strength`."""
        span = self.spans[self.strength]
        rising = self.search.strongest < self.search.weakest
        return (span.low, span.high) if rising else (span.high, span.low)

    @cached_property
    def parts(self) -> dict[str, int]:
        """The blocks and layers that train, in order, with their sizes.

        There is one part alone for a model from scratch, whose random layers are of little use.
        """
        sizes = dict[str, int]()
        for name, part in self._part_of.items():
            sizes[part] = sizes.get(part, 0) + self.original.start[name].numel()
        return sizes

    @cached_property
    def _part_of(self) -> dict[str, str]:
        outline = self.original.outline
        matches = {name: outline.pretrained and _BLOCK.match(name) for name in outline.start}
        return {name: match[0] if match else "" for name, match in matches.items()}

    @cached_property
    def spans(self) -> dict[str, Span]:
        plan, search, own = self.original, self.search, self.original.profile.training
        ends = sorted((search.strongest, search.weakest))
        bounds: dict[str, tuple[float, float]] = {self.strength: (ends[0], ends[1])}
        bounds |= {f"defence.{self.name}.{key}": (low, high) for key, low, high in search.others}
        largest, protocol = max(map(len, plan.holdings.values())), plan.profile.federation.protocol
        counts = {"training.batch_size": (min(own.batch_size, largest), largest)}
        if protocol != "sgd":
            counts["training.local_epochs"] = (1, 2 * own.local_epochs)
        if protocol != "central":
            # Rounds are what a federation pays for, so it is asked for no more than it has.
            counts["federation.rounds"] = (math.ceil(len(plan.schedule) / 3), len(plan.schedule))
        counts[PARTS] = (1, len(self.parts))
        bounds |= {_LEARNING_RATE: (0, 0)} if _LEARNING_RATE in self.ranges else {RATE: (1 / 3, 3)}
        bounds |= {_MOMENTUM: (0, 0.9)} if own.optimiser == "sgd" else {}
        spans: dict[str, Span] = {}
        for key, usual in (bounds | counts).items():
            low, high = self.ranges.get(key, usual)
            if key.endswith(".epsilon") and self.most_epsilon:
                if key in self.ranges and low > self.most_epsilon:
                    raise InputError(f"The range of {key} lies above its limit.", "Change one.")
                low, high = min(low, self.most_epsilon), min(high, self.most_epsilon)
            if key in counts:
                spans[key] = IntDistribution(int(low), int(high), log=True)
            else:
                spans[key] = FloatDistribution(low, high, log=key != _MOMENTUM)
        return spans

    def settled(self, point: Point) -> tuple[Point, dict[str, Any]]:
        """The whole point and its settings. What the `point` leaves out suits the defence."""
        point = {PARTS: len(self.parts), RATE: 1} | point
        point = {key: _inside(self.spans[key], point[key]) for key in point if key in self.spans}
        suited = self._point_of(self._planned(point)).items()
        point |= {key: _inside(self.spans[key], value) for key, value in suited if key not in point}
        # From the whole point, so that it always means the same training.
        (plan := self._planned(point)).require_private()
        training, options = plan.profile.training, plan.profile.defence[self.name]
        settings = {self.strength: point[self.strength]}
        settings |= {f"defence.{self.name}.{key}": value for key, value in options.items()}
        settings |= {key: point[key] for key in sorted(point) if "." in key}
        if RATE in point:
            settings[_LEARNING_RATE] = rounded(training.learning_rate * point[RATE])
        was = dict(self.original.profile.training)
        changed = {f"training.{key}": value for key, value in training if value != was[key]}
        return point, settings | {k: v for k, v in changed.items() if k not in settings}

    def guarantee_at(self, strength: float) -> Guarantee | None:
        uses = self._planned({self.strength: strength}).defences.uses
        return next(use.guarantee for use in uses if use.name == self.name)

    def _planned(self, point: Point) -> Plan:
        original, own = self.original, self.original.profile.training
        fixed: dict[str, Any] = {key: value for key, value in point.items() if "." in key}
        if (count := int(point.get(PARTS, len(self.parts)))) < len(self.parts):
            last = dict(list(self.parts.items())[-count:])
            # The name of a whole part would thaw what the user has frozen in it.
            tensors = [name for name, part in self._part_of.items() if part in last]
            fixed["training.train_only"] = tensors if own.train_only else list(last)
            # A step that is to change the outputs as much has to move fewer weights further.
            longer = math.sqrt(sum(self.parts.values()) / sum(last.values()))
            fixed = {_LEARNING_RATE: own.learning_rate * longer} | fixed
        profile = load_profile(
            original.profile, {f"defence.{self.name}": dict(self.options)} | fixed
        )
        plan = Plan.draw(profile, original.dataset, stored=original.architecture)
        kept = {*point, *(f"defence.{self.name}.{key}" for key in self.options)}
        return adapted(plan, lambda name, key: name == self.name and key not in kept, silent)[0]

    def _point_of(self, plan: Plan) -> Point:
        options = options_for(self.spec, plan.profile)
        own = {f"defence.{self.name}.{key}": value for key, value in options}
        own["federation.rounds"] = len(plan.schedule)
        keys = (key for key in self.spans if "." in key)
        return {key: own[key] if key in own else setting(plan.profile, key) for key in keys}


def families(original: Plan, aims: Aims, ranges: Ranges, options: PluginOptions) -> list[Family]:
    """Those that could meet the limits. One that comes with a guarantee is first."""
    usual = _families(original, aims, {}, options)
    known = {key for each in usual for key in each.spans if "." in key} | {_LEARNING_RATE}
    for key, (low, high) in ranges.items():
        if key not in known:
            raise unknown_name("setting to search", key, known)
        if not (low <= high and (low > 0 or (low == 0 and key == _MOMENTUM))):
            raise InputError(
                f"The range {low:g}:{high:g} of {key} is empty, or reaches 0.",
                f"Write it as --range {key}=LOW:HIGH, with 0 < LOW <= HIGH.",
            )
        for end in (low, high):
            load_profile(original.profile, {key: end})
    return sorted(
        _families(original, aims, ranges, options),
        key=lambda each: each.search.strength != "epsilon",
    )


def usable(every: Sequence[Family], aims: Aims) -> tuple[list[Family], list[str]]:
    """Those that this model can be trained with, and why the others cannot."""
    able, reasons = [], []
    for family in every:
        try:
            family.settled({family.strength: family.ends[1]})
            if aims.epsilon and not family.guarantee_at(family.ends[1]):
                raise InputError("It gives this training no epsilon.", "Limit the leak instead.")
            able.append(family)
        except InputError as error:
            reasons.append(f"{family.name} cannot be tried. {error.cause} {error.remedy}")
    if not able:
        raise InputError("No defence could meet those limits.", " ".join(reasons) or "Add one.")
    return able, reasons


def _families(
    original: Plan, aims: Aims, ranges: Ranges, options: PluginOptions
) -> Iterator[Family]:
    views, profile = get_args(ViewName), original.profile
    widest = max(map(views.index, aims.views), default=0)
    for name, spec in installed().of_kind(Defence).items():
        if (search := spec.search) is None or views.index(search.against) < widest:
            continue
        on_updates = Defences.of(profile, [name]).act_in("send", "receive", "release")
        if on_updates and profile.federation.protocol == "central":
            continue
        varied = {search.strength, *search.overruling, *(key for key, _, _ in search.others)}
        own = {key: value for key, value in options.get(name, {}).items() if key not in varied}
        if aims.epsilon is None or search.strength == "epsilon":
            yield Family(spec, search, original, ranges, aims.epsilon, own)


def _inside(span: Span, value: float) -> float:
    if isinstance(span, IntDistribution):
        return min(max(round(value), span.low), span.high)
    return min(max(rounded(value), span.low), span.high)


def rounded(value: float) -> float:
    return float(f"{value:.2g}")
