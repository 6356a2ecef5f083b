"""Everything that a plugin imports. The names that register a plugin do not load torch."""

from typing import TYPE_CHECKING

from cia_cli.base.errors import CiaError as CiaError
from cia_cli.base.errors import InputError as InputError
from cia_cli.base.errors import NotApplicableError as NotApplicableError
from cia_cli.base.lazy import exported_names, lazy_attributes
from cia_cli.base.settings import Options as Options
from cia_cli.schema.documents.defences import ClientNumbers as ClientNumbers
from cia_cli.schema.documents.defences import Guarantee as Guarantee
from cia_cli.schema.documents.defences import Handover as Handover
from cia_cli.schema.documents.premises import Premise as Premise
from cia_cli.schema.metrics import Metric as Metric
from cia_cli.schema.specs import ChainAttack as ChainAttack
from cia_cli.schema.specs import Defence as Defence
from cia_cli.schema.specs import EmbeddingAttack as EmbeddingAttack
from cia_cli.schema.specs import MembershipAttack as MembershipAttack
from cia_cli.schema.specs import PropertyAttack as PropertyAttack
from cia_cli.schema.specs import ReconstructionAttack as ReconstructionAttack
from cia_cli.schema.specs import Search as Search
from cia_cli.schema.specs import SourceAttack as SourceAttack
from cia_cli.schema.specs import Spec as Spec
from cia_cli.schema.specs import T2IAttack as T2IAttack
from cia_cli.schema.specs import hookimpl as hookimpl

if TYPE_CHECKING:
    from cia_cli.base.arrays import Flags as Flags
    from cia_cli.base.arrays import Floats as Floats
    from cia_cli.base.arrays import Ints as Ints
    from cia_cli.checks.base import Inspection as Inspection
    from cia_cli.core.records import Records as Records
    from cia_cli.core.stream import Round as Round
    from cia_cli.core.task import Task as Task
    from cia_cli.core.weights import half_type as half_type
    from cia_cli.core.weights import moved_rows as moved_rows
    from cia_cli.kinds.base import Kind as Kind
    from cia_cli.models.imprint import Imprint as Imprint
    from cia_cli.signals.gradients import losses_and_norms as losses_and_norms
    from cia_cli.signals.matching import Matching as Matching
    from cia_cli.signals.rules import layer_rule as layer_rule
    from cia_cli.signals.tap import Tap as Tap
    from cia_cli.sources.custom import Source as Source
    from cia_cli.stats.caps import Curve as Curve
    from cia_cli.stats.intervals import share as share
    from cia_cli.threat.context import AttackContext as AttackContext
    from cia_cli.threat.context import ChainEvidence as ChainEvidence
    from cia_cli.threat.context import ReconstructionContext as ReconstructionContext
    from cia_cli.threat.observers import Observation as Observation
    from cia_cli.threat.observers import ObserverContext as ObserverContext
    from cia_cli.threat.observers import PropertyContext as PropertyContext
    from cia_cli.threat.observers import PropertyEvidence as PropertyEvidence
    from cia_cli.training.augmentation import possible_views as possible_views
    from cia_cli.training.defences import Learner as Learner
    from cia_cli.training.defences import Safeguard as Safeguard
    from cia_cli.training.outline import Outline as Outline
    from cia_cli.training.outline import Workload as Workload
    from cia_cli.training.recipe import Recipe as Recipe
else:
    __all__, __getattr__ = exported_names(__file__), lazy_attributes(__file__)
