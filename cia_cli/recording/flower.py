"""Recording in Flower. Both wrappers only look on: they change no message and draw no number."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Message, MetricRecord
from flwr.server.workflow.constant import MAIN_PARAMS_RECORD
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from cia_cli.recording.flower_strategy import NAME_KEYS, NOT_OUTERMOST, RecordedFitStrategy, Wrapper
from cia_cli.recording.recorder import Recorder, looking_on
from cia_cli.recording.weights import Decoded

_WATCHED = ("configure_train", "aggregate_train", "aggregate_evaluate")


class RecordedStrategy(Wrapper, Strategy):
    """Wraps any `strategy`, of the Message API or of the `Strategy` API. Put it outermost.

    A client's name is `client-name` or `partition-id` in a ConfigRecord of its reply or in its
    `fit`'s metrics, or else its node's id, which changes when the node registers again. `out`,
    `model`, `preprocess` and `budget_gb` are as for `Recorder`, and the methods' arguments are
    Flower's.
    """

    strategy: Strategy

    def __new__(
        cls,
        strategy: Any = None,
        out: str | Path | None = None,
        *,
        model: str | None = None,
        preprocess: str | None = None,
        budget_gb: float = 10,
    ) -> Any:
        if hasattr(strategy, "configure_fit") and not isinstance(strategy, Strategy):
            return RecordedFitStrategy(
                strategy, out, model=model, preprocess=preprocess, budget_gb=budget_gb
            )
        return super().__new__(cls)

    def __init__(self, strategy: Any, out: str | Path | None = None, **options: Any) -> None:
        super().__init__(strategy, Strategy, partial(Recorder, out, **options))
        self._count_key = getattr(self._layers[-1], "weighted_by_key", "num-examples")
        self._own = {name: getattr(strategy, name) for name in _WATCHED}
        self._arrays, self._started = ArrayRecord(), False

    def start(self, *arguments: Any, **named: Any) -> Result:
        """Takes what the strategy's own `start` takes, with its defaults."""
        call = inspect.signature(self.strategy.start).bind(*arguments, **named)
        given = call.arguments if "evaluate_fn" in call.arguments else named
        if evaluate := given.get("evaluate_fn"):
            given["evaluate_fn"] = lambda *each: self._noting_accuracy(evaluate(*each))
        self._started = True
        with self.recorder, self._in_the_strategys_place():
            if given is named:
                return self.strategy.start(*arguments, **named)
            return self.strategy.start(*call.args, **call.kwargs)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if not self._started:
            self.recorder.note_problem(NOT_OUTERMOST)
        self._arrays = arrays
        self.recorder.start_round(Decoded(Array.numpy, arrays))
        configure: Callable[..., Iterable[Message]] = self._own["configure_train"]
        return configure(server_round, arrays, config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        replies = list(replies)
        # Now, since clipping at the server overwrites the replies.
        with looking_on(self.recorder):
            answered = [reply for reply in replies if not reply.has_error()]
            for reply in sorted(answered, key=self._name):
                self._add(reply)
        arrays, metrics = self._own["aggregate_train"](server_round, replies)
        self.recorder.end_round(Decoded(Array.numpy, self._arrays if arrays is None else arrays))
        return arrays, metrics

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return self.strategy.configure_evaluate(server_round, arrays, config, grid)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        return self._noting_accuracy(self._own["aggregate_evaluate"](server_round, replies))

    def summary(self) -> None:
        self.strategy.summary()

    @contextmanager
    def _in_the_strategys_place(self) -> Iterator[None]:
        """A strategy may have a `start` of its own, which calls its own methods and not ours."""
        own = vars(self.strategy)
        before = {name: own[name] for name in _WATCHED if name in own}
        own.update({name: getattr(self, name) for name in _WATCHED})
        try:
            yield
        finally:
            for name in _WATCHED:
                del own[name]
            own.update(before)

    def _add(self, reply: Message) -> None:
        counts = (each.get(self._count_key) for each in reply.content.metric_records.values())
        count = next((each for each in counts if isinstance(each, int | float)), 1)
        records = list(reply.content.array_records.values())
        # Beside the model or a part of it, a reply may hold others, such as control variates.
        known = [each for each in records if each.keys() <= self._arrays.keys()]
        model = max(known or records, key=len, default=None)
        tensors = None if model is None else Decoded(Array.numpy, model)
        self.recorder.add_update(self._name(reply), tensors, count=count, stage=self._stage)

    @staticmethod
    def _name(reply: Message) -> str:
        configs, metrics = reply.content.config_records, reply.content.metric_records
        records: list[Mapping[str, Any]] = [*configs.values(), *metrics.values()]
        names = (record[key] for key in NAME_KEYS for record in records if key in record)
        return str(next(names, reply.metadata.src_node_id))


class RecordedWorkflow(AbstractContextManager["RecordedWorkflow"]):
    """Wraps a fit `workflow` such as `SecAggPlusWorkflow`, and records the global models alone.

    Flower runs SecAgg+ only as a workflow. It hands the strategy the aggregate as if each client
    had sent it, so there is no update to record. Use it in a `with` block. `out`, `model`,
    `preprocess` and `budget_gb` are as for `Recorder`.
    """

    def __init__(
        self,
        workflow: Callable[[Grid, Context], None],
        out: str | Path | None = None,
        *,
        model: str | None = None,
        preprocess: str | None = None,
        budget_gb: float = 10,
    ) -> None:
        self.workflow, name = workflow, getattr(workflow, "__name__", type(workflow).__name__)
        source = f"Flower {version('flwr')}, {name}"
        self.recorder = Recorder(
            out, model=model, preprocess=preprocess, budget_gb=budget_gb, source=source
        )

    def __call__(self, grid: Grid, context: Context) -> None:
        with looking_on(self.recorder):
            self.recorder.start_round(_parameters(context))
        self.workflow(grid, context)
        with looking_on(self.recorder):
            self.recorder.end_round(_parameters(context))

    def __exit__(self, *exception: object) -> None:
        self.recorder.close()


def _parameters(context: Context) -> list[Any]:
    from flwr.common import parameters_to_ndarrays
    from flwr.compat.common.recorddict_compat import arrayrecord_to_parameters

    record = context.state.array_records[MAIN_PARAMS_RECORD]
    return list(parameters_to_ndarrays(arrayrecord_to_parameters(record, keep_input=True)))
