"""Recording around Flower's workflows for secure aggregation. It changes no message."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any
from unittest.mock import patch

from flwr.app import Context
from flwr.compat.common.recorddict_compat import arrayrecord_to_parameters
from flwr.server import LegacyContext
from flwr.server.workflow.constant import MAIN_PARAMS_RECORD
from flwr.serverapp import Grid

from cia_cli.recording.flower_strategy import Arrays
from cia_cli.recording.recorder import looking_on
from cia_cli.recording.server import ServerRecorder


class RecordedWorkflow(AbstractContextManager["RecordedWorkflow"]):
    """Wraps a fit `workflow` such as `SecAggPlusWorkflow`, under which the server sees no update.

    It records the global models, and the mean that the server unmasks, before the strategy adds
    noise to that, takes an optimiser's step or discards it. Use it in a `with` block. `out`,
    `model`, `preprocess` and `budget_gb` are as for `Recorder`.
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
        self.recorder = ServerRecorder(
            out, model=model, preprocess=preprocess, budget_gb=budget_gb, source=source
        )
        self.recorder.serve(name)
        self.recorder.may_have_gaps()
        self._mean: Arrays | None = None

    def __call__(self, grid: Grid, context: Context) -> None:
        self._mean = None
        with looking_on(self.recorder):
            self.recorder.start_round(_parameters(context))
        with ExitStack() as patches:
            if isinstance(context, LegacyContext):
                self.recorder.expect(context.config.num_rounds)
                noting = partial(self._aggregate_fit, context.strategy.aggregate_fit)
                patches.enter_context(patch.object(context.strategy, "aggregate_fit", noting))
            try:
                self.workflow(grid, context)
            finally:
                with looking_on(self.recorder):
                    self.recorder.end_with_mean(_parameters(context), self._mean)

    def __exit__(self, *exception: object) -> None:
        self.recorder.close()

    def _aggregate_fit(self, own: Any, server_round: int, results: Any, failures: Any) -> Any:
        """Secure aggregation hands the strategy the mean as if each client had sent it."""
        with looking_on(self.recorder):
            sent = [result.parameters.tensors for _, result in results]
            if sent and all(each == sent[0] for each in sent):
                self._mean = Arrays(list(sent[0]))
        return own(server_round, results, failures)


def _parameters(context: Context) -> Arrays:
    record = context.state.array_records[MAIN_PARAMS_RECORD]
    return Arrays(arrayrecord_to_parameters(record, keep_input=True).tensors)
