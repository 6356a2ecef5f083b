"""Recording through Flower's `Strategy` API, whose models are lists of arrays without names."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from importlib.metadata import version
from numbers import Real
from pathlib import Path
from typing import Any

from flwr.common import FitIns, FitRes, Parameters, bytes_to_ndarray
from flwr.server import ClientManager
from flwr.server import strategy as fit_api
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import Strategy
from flwr.serverapp import strategy as message_api

from cia_cli.recording.recorder import Recorder, looking_on
from cia_cli.recording.server import TREES, OpenEndedRecorder, ServerRecorder, reason_against
from cia_cli.recording.weights import ModelLike
from cia_cli.schema.manifest import UpdateStage

NAME_KEYS = ("client-name", "partition-id")
NOT_OUTERMOST = (
    "RecordedStrategy was not the outermost strategy. If one around it clips or adds noise, the "
    "recording lacks the updates as sent and the models as released."
)
_CHANGING_THE_UPDATES = (
    fit_api.DifferentialPrivacyServerSideAdaptiveClipping,
    fit_api.DifferentialPrivacyServerSideFixedClipping,
    fit_api.DPFedAvgFixed,
    message_api.DifferentialPrivacyServerSideAdaptiveClipping,
    message_api.DifferentialPrivacyServerSideFixedClipping,
)
_REFUSED = dict.fromkeys(("FedXgbBagging", "FedXgbCyclic", "FedXgbNnAvg"), TREES) | {
    "FedAvgAndroid": "it sends bare bytes, which do not say what shapes the tensors have"
}
# Only words that say where it was measured. Others, as in top5_acc, make it another figure.
_WHERE = (
    "test|eval|evaluate|evaluation|val|valid|validation|global|server|central|centralised|"
    "centralized|federated|distributed|aggregated|agg|avg|average|overall|model|top1"
)
_ACCURACY = re.compile(f"({_WHERE})*acc(uracy)?({_WHERE}|1)*")


class Arrays:
    """A list of arrays in Flower's bytes. They are decoded on use, inside the recorder's guard."""

    def __init__(self, tensors: Sequence[bytes]) -> None:
        self._tensors = tensors

    def __iter__(self) -> Iterator[Any]:
        return map(bytes_to_ndarray, self._tensors)


class Wrapper:
    """Reads and sets the attributes of its `strategy`, as if it were that."""

    def __init__(self, strategy: Any, api: type, recorder: Callable[..., ServerRecorder]) -> None:
        """`api` is the base class of the strategies that it may wrap in turn."""
        self.strategy, self._layers = strategy, [strategy]
        for layer in self._layers:
            held = (each for each in vars(layer).values() if isinstance(each, api))
            self._layers += [each for each in held if each not in self._layers]
        names = " around ".join(type(each).__name__ for each in self._layers)
        self.recorder = recorder(source=f"Flower {version('flwr')}, {names}")
        self.recorder.serve(names)
        self._refusal = reason_against(self._layers, _REFUSED, "flwr")
        if self._refusal:
            self.recorder.refuse(self._refusal)
        changes = any(isinstance(each, _CHANGING_THE_UPDATES) for each in self._layers)
        self._stage: UpdateStage = "before_defence" if changes else "after_defence"

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "strategy"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        ours = name in ("strategy", "recorder") or name.startswith("_")
        object.__setattr__(self if ours else self.strategy, name, value)

    def _start_round(
        self, model: Any, sent: Iterable[Any], read: Callable[[Any], ModelLike]
    ) -> None:
        """The global `model` and those that the clients are `sent` are in Flower's own form."""
        distinct: list[Any] = []
        for each in sent:
            distinct += [] if each in distinct else [each]
        others = [read(each) for each in distinct if each != model]
        self.recorder.start_with(read(model), others, len(others) < len(distinct))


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
        instructions = self.strategy.configure_fit(server_round, parameters, client_manager)
        if not self._refusal:
            with looking_on(self.recorder):
                self._global = list(parameters.tensors)
                if sent := [list(each.parameters.tensors) for _, each in instructions]:
                    self._start_round(self._global, sent, Arrays)
        return instructions

    def aggregate_fit(
        self, server_round: int, results: list[tuple[ClientProxy, FitRes]], failures: Any
    ) -> tuple[Parameters | None, dict[str, Any]]:
        if self._refusal:
            return self.strategy.aggregate_fit(server_round, results, failures)
        # Now, since clipping at the server overwrites the results.
        with looking_on(self.recorder):
            # A client that reports a failure may have sent its model all the same.
            failed = (f for f in failures if isinstance(f, tuple) and f[1].parameters.tensors)
            for client, result in (*results, *failed):
                name, arrays = _name(client, result), Arrays(result.parameters.tensors)
                self.recorder.add_update(name, arrays, count=result.num_examples, stage=self._stage)
        try:
            parameters, metrics = self.strategy.aggregate_fit(server_round, results, failures)
            self._global = list(parameters.tensors) if parameters else self._global
        finally:
            self.recorder.end_round(Arrays(self._global))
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
