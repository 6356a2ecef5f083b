"""Recording in NVFlare, from its server's events. It changes no message and draws no number."""

import threading
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

from nvflare.apis.dxo import DataKind, MetaKey, from_shareable
from nvflare.apis.event_type import EventType
from nvflare.apis.filter import Filter
from nvflare.apis.fl_constant import FLContextKey, ReturnCode
from nvflare.app_common.abstract.model import ModelLearnableKey
from nvflare.app_common.app_constant import AppConstants
from nvflare.app_common.app_event_type import AppEventType

from cia_cli.base.files import user_path
from cia_cli.base.references import anchored
from cia_cli.recording.recorder import Recorder, SortingRecorder, looking_on
from cia_cli.recording.weights import Decoded
from cia_cli.schema.manifest import UpdateKind

_KINDS: dict[str, UpdateKind] = {DataKind.WEIGHTS: "weights", DataKind.WEIGHT_DIFF: "difference"}


class RecordingFilter(Filter):  # type: ignore[misc]
    """Records an NVFlare job. Add it with `recipe.add_server_input_filter(RecordingFilter(out))`.

    It records updates as the sites send them, wherever it stands among the filters, and also works
    as a component of the server. A client's name is its site's, and its count is its number of
    steps. `out`, `model`, `preprocess` and `budget_gb` are as for `Recorder`, on the server.
    """

    def __init__(
        self,
        out: str | Path,
        *,
        model: str | None = None,
        preprocess: str | None = None,
        budget_gb: float = 10,
    ) -> None:
        super().__init__()
        # NVFlare writes these attributes into the job, and makes the filter anew in another folder.
        self.out, self.budget_gb = str(user_path(out).absolute()), budget_gb
        self.model, self.preprocess = (each and anchored(each) for each in (model, preprocess))
        self._recorder: Recorder | None = None
        self._lock = threading.Lock()
        self._task: Any = None
        self._training = self._encoded = False

    def process(self, shareable: Any, fl_ctx: Any) -> Any:
        return shareable

    def add_to_fed_job(self, job: Any, ctx: Any, **kwargs: Any) -> None:
        # Or NVFlare would copy some of cia's files into the job, where they hide the rest.
        job.set_app_packages([*job.job.app_packages, "cia_cli"])
        # A recipe takes only filters, and events are what reach it for every task.
        job.add_component(ctx.comp_id or "cia", self, ctx)

    def handle_event(self, event_type: str, fl_ctx: Any) -> None:
        handle: Callable[[Recorder, Any], None] | None = {
            AppEventType.BEFORE_TRAIN_TASK: self._sending,
            EventType.BEFORE_TASK_RESULT_FILTER: self._received,
            EventType.AFTER_TASK_RESULT_FILTER: self._filtered,
            AppEventType.AFTER_SHAREABLE_TO_LEARNABLE: self._aggregated,
            EventType.END_RUN: lambda recorder, _: recorder.close(),
        }.get(event_type)
        if handle is None:
            return
        with self._lock:
            self._recorder = self._recorder or SortingRecorder(
                self.out,
                model=self.model,
                preprocess=self.preprocess,
                budget_gb=self.budget_gb,
                source=f"NVFlare {version('nvflare')}",
            )
            with looking_on(self._recorder):
                handle(self._recorder, fl_ctx)

    def _sending(self, recorder: Recorder, context: Any) -> None:
        """This comes for each site, and for validation too, so only a reply starts the round."""
        task = context.get_prop(AppConstants.TRAIN_SHAREABLE)
        if self._task is None or _round_of(task) != self._task[0] or not self._training:
            # Filters on the way out may replace the task's tensors.
            self._task = _round_of(task), dict(from_shareable(task).data)

    def _received(self, recorder: Recorder, context: Any) -> None:
        self._encoded = not self._add(recorder, context, may_wait=True)

    def _filtered(self, recorder: Recorder, context: Any) -> None:
        if self._encoded:
            self._add(recorder, context, may_wait=False)

    def _add(self, recorder: Recorder, context: Any, may_wait: bool) -> bool:
        """False for a reply that is quantised or encrypted, if the filters may yet decode it."""
        reply = context.get_prop(FLContextKey.TASK_RESULT)
        if self._task is None or reply.get_return_code(ReturnCode.OK) != ReturnCode.OK:
            return True
        if context.get_prop(FLContextKey.TASK_NAME) == AppConstants.TASK_SUBMIT_MODEL:
            return True  # For the evaluation across sites, after the training.
        sent, (number, start) = from_shareable(reply), self._task
        if sent.data_kind == DataKind.METRICS or not sent.data:
            return True
        if _round_of(reply) not in (None, number):
            raise ValueError("a site answered after its round had ended")
        if may_wait and sent.get_meta_prop(MetaKey.PROCESSED_ALGORITHM):
            return False
        if sent.data_kind not in _KINDS:
            raise ValueError(f"a site sent {sent.data_kind}, and not weights or their difference")
        if not self._training:
            self._training = True
            recorder.start_round(Decoded(_read, start))
        recorder.add_update(
            context.get_peer_context().get_identity_name(),
            Decoded(_read, sent.data),
            count=sent.get_meta_prop(MetaKey.NUM_STEPS_CURRENT_ROUND) or 1,
            kind=_KINDS[sent.data_kind],
        )
        return True

    def _aggregated(self, recorder: Recorder, context: Any) -> None:
        if self._training:
            self._training = False
            model = context.get_prop(AppConstants.GLOBAL_MODEL)
            recorder.end_round(Decoded(_read, model[ModelLearnableKey.WEIGHTS]))


def _read(value: Any) -> Any:
    """NVFlare may have moved a tensor to disk."""
    return value.materialize() if hasattr(value, "materialize") else value


def _round_of(message: Any) -> Any:
    return message.get_cookie(AppConstants.CONTRIBUTION_ROUND)
