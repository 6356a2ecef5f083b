"""Recording through Flower's `Strategy` API, whose models are lists of arrays without names."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from importlib.metadata import version
from numbers import Real
from pathlib import Path
from typing import Any

from flwr.app import MetricRecord
from flwr.common import FitIns, FitRes, Parameters, bytes_to_ndarray
from flwr.server import ClientManager
from flwr.server import strategy as fit_api
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import Strategy
from flwr.serverapp import strategy as message_api

from cia_cli.recording.recorder import OpenEndedRecorder, Recorder, looking_on
from cia_cli.schema.manifest import UpdateStage

NAME_KEYS = ("client-name", "partition-id")
NOT_OUTERMOST = (
    "RecordedStrategy was not the outermost strategy. If one around it clips or adds noise, the "
    "recording lacks the updates as sent and the models as released."
)
_CLIPPING_AT_THE_SERVER = (
    fit_api.DifferentialPrivacyServerSideAdaptiveClipping,
    fit_api.DifferentialPrivacyServerSideFixedClipping,
    message_api.DifferentialPrivacyServerSideAdaptiveClipping,
    message_api.DifferentialPrivacyServerSideFixedClipping,
)
# Only words that say where it was measured. Others, as in top5_acc, make it another figure.
_WHERE = (
    "test|eval|evaluate|evaluation|val|valid|validation|global|server|central|centralised|"
    "centralized|federated|distributed|aggregated|agg|avg|average|overall|model|top1"
)
_ACCURACY = re.compile(f"({_WHERE})*acc(uracy)?({_WHERE}|1)*")


class Wrapper:
    """Reads and sets the attributes of its `strategy`, as if it were that."""

    def __init__(self, strategy: Any, api: type, recorder: Callable[..., Recorder]) -> None:
        """`api` is the base class of the strategies that it may wrap in turn."""
        self.strategy, self._layers = strategy, [strategy]
        while isinstance(inner := getattr(self._layers[-1], "strategy", None), api):
            self._layers.append(inner)
        names = " around ".join(type(each).__name__ for each in self._layers)
        self.recorder = recorder(source=f"Flower {version('flwr')}, {names}")
        clips = any(isinstance(each, _CLIPPING_AT_THE_SERVER) for each in self._layers)
        self._stage: UpdateStage = "before_defence" if clips else "after_defence"

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "strategy"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        ours = name in ("strategy", "recorder") or name.startswith("_")
        object.__setattr__(self if ours else self.strategy, name, value)

    def _noting_accuracy(self, metrics: MetricRecord | None) -> MetricRecord | None:
        note_accuracy(self.recorder, metrics)
        return metrics


class RecordedFitStrategy(Wrapper, Strategy):
    """What `RecordedStrategy` makes of a strategy with `configure_fit` and `aggregate_fit`."""

    strategy: Strategy

    def __init__(self, strategy: Strategy, out: str | Path | None = None, **options: Any) -> None:
        super().__init__(strategy, Strategy, partial(OpenEndedRecorder, out, **options))
        self._global: list[bytes] = []
        self._evaluated = 0

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters | None:
        return self.strategy.initialize_parameters(client_manager)

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        self._require_released(parameters)
        self._global = list(parameters.tensors)
        instructions = self.strategy.configure_fit(server_round, parameters, client_manager)
        with looking_on(self.recorder):
            if any(each.parameters.tensors != self._global for _, each in instructions):
                self.recorder.note_problem(
                    "Clients were sent other arrays than the global model, which are not recorded."
                )
        if instructions:
            self.recorder.start_round(map(bytes_to_ndarray, self._global))
        return instructions

    def aggregate_fit(
        self, server_round: int, results: list[tuple[ClientProxy, FitRes]], failures: Any
    ) -> tuple[Parameters | None, dict[str, Any]]:
        # Now, since clipping at the server overwrites the results.
        with looking_on(self.recorder):
            for client, result in sorted(results, key=lambda pair: _name(*pair)):
                name = _name(client, result)
                arrays = map(bytes_to_ndarray, result.parameters.tensors)
                self.recorder.add_update(name, arrays, count=result.num_examples, stage=self._stage)
        parameters, metrics = self.strategy.aggregate_fit(server_round, results, failures)
        self._global = list(parameters.tensors) if parameters else self._global
        self.recorder.end_round(map(bytes_to_ndarray, self._global))
        return parameters, metrics

    def evaluate(self, server_round: int, parameters: Parameters) -> Any:
        self._require_released(parameters)
        result = self.strategy.evaluate(server_round, parameters)
        if result and note_accuracy(self.recorder, result[1]):
            self._evaluated = server_round
        return result

    def configure_evaluate(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> Any:
        return self.strategy.configure_evaluate(server_round, parameters, client_manager)

    def aggregate_evaluate(self, server_round: int, results: Any, failures: Any) -> Any:
        loss, metrics = self.strategy.aggregate_evaluate(server_round, results, failures)
        if self._evaluated != server_round:
            note_accuracy(self.recorder, metrics)
        return loss, metrics

    def _require_released(self, parameters: Parameters) -> None:
        if self._global and parameters.tensors != self._global:
            self.recorder.note_problem(NOT_OUTERMOST)


def note_accuracy(recorder: Recorder, metrics: Mapping[str, Any] | None) -> bool:
    """Reports the plain accuracy, a share or a percentage, if one of the `metrics` is that."""
    with looking_on(recorder):
        named = ((re.sub(r"[\W_]", "", n.lower()), value) for n, value in (metrics or {}).items())
        found = [value for name, value in named if _ACCURACY.fullmatch(name)]
        if len(found) == 1 and isinstance(found[0], Real):
            value = float(found[0])
            recorder.report_accuracy(value / 100 if value > 1 else value)
            return True
    return False


def _name(client: ClientProxy, result: FitRes) -> str:
    names = (result.metrics[key] for key in NAME_KEYS if key in result.metrics)
    return str(next(names, client.cid))
