"""What NVFlare's events leave unsaid: which controller runs, and the models that it makes."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

from nvflare.app_common.workflows.base_model_controller import BaseModelController

from cia_cli.recording.server import TREES

_AMONG_SITES = "the sites send their models to each other, and the server sees none"
REFUSED = {
    "CollabController": "its calls do not say which of their values are models",
    "CollectAndAssembleAggregator": "it does not train a neural network",
    "CollectAndAssembleModelAggregator": "it does not train a neural network",
    "DistOptController": _AMONG_SITES,
    "FeatureElectionController": "it sends its weights in messages of its own",
    "FedAvgLR": "its sites send Hessians, which no attack here reads",
    "HEInTimeAccumulateWeightedAggregator": "its server holds only encrypted models",
    "ScatterAndGatherForEdge": "its devices' updates are added up before they reach the server",
    "ServerSideController": _AMONG_SITES,
    "SplitNNController": "its sites exchange activations, and the server sees no model",
    "TieController": "it runs another program. In a Flower app, use RecordedStrategy",
    "XGBBaggingAggregator": TREES,
    "XGBController": TREES,
    "XGBFedController": TREES,
}
"""By the name of a controller's class or of its aggregator's, or of one that it derives from."""
TRAINS_NOTHING = (
    "CmdTaskController",
    "CrossSiteEval",
    "CrossSiteEvalServerController",
    "CrossSiteModelEval",
    "EvalController",
    "InitializeGlobalWeights",
    "PSIController",
    "StatisticsController",
)


def calling_controller() -> Any:
    """The `ModelController` that fired the event under way, if one did. The event does not say."""
    return next((each for each in _callers() if isinstance(each, BaseModelController)), None)


def _callers() -> Iterator[object]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == "_prepare_task_data":
            yield frame.f_locals.get("self")


class Watch:
    """Hears of a `ModelController`'s new and saved models. Under FedOpt, no event holds either."""

    def __init__(self, updated: Callable[[Any], None], saved: Callable[[Any], None]) -> None:
        self._listeners = {"update_model": updated, "save_model": saved}
        self._patches, self._controller = ExitStack(), None
        self.is_inside = False
        """Whether one of those methods is running. A subclass may yet add noise to its model."""

    def follow(self, controller: Any) -> None:
        if controller is self._controller:
            return
        self._patches.close()
        self._controller = controller
        for name, listener in self._listeners.items():
            if own := getattr(controller, name, None):
                heard = self._heard(own, listener)
                self._patches.enter_context(patch.object(controller, name, heard))

    def _heard(self, own: Callable[..., Any], listener: Callable[[Any], None]) -> Any:
        def method(*arguments: Any, **named: Any) -> Any:
            was_inside, self.is_inside = self.is_inside, True
            try:
                returned = own(*arguments, **named)
            finally:
                self.is_inside = was_inside
            # Without a new model, it has changed or saved the one that it was given.
            models = returned, *arguments, *named.values()
            if params := next((each.params for each in models if hasattr(each, "params")), None):
                listener(params)
            return returned

        return method
