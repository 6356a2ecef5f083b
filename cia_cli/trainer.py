"""Records a training by transformers' or TRL's trainer as a run."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from transformers.trainer_callback import TrainerCallback

if TYPE_CHECKING:
    from cia_cli.recording.trainer.watch import Watch

__all__ = ["RecordingCallback"]


class RecordingCallback(TrainerCallback):  # type: ignore[misc]
    """Give it to a trainer as `callbacks=[RecordingCallback("runs/mine")]`, then audit that run.

    `out` is the run's folder. Of the training rows, and of each evaluation set, it keeps a fair
    sample of at most `most_records`. It never changes or stops the training. What it could not do
    is logged, listed in `problems`, and repeated by every audit of the run.
    """

    def __init__(self, out: str | Path | None = None, *, most_records: int = 10_000) -> None:
        self.folder: Path | None = None
        """The run, once training has begun. If `out` was taken, a folder beside it."""
        self.problems: list[str] = []
        self._out, self._most = out, most_records
        self._watch: Watch | None = None

    def on_train_begin(self, *given: Any, **named: Any) -> None:
        try:
            # This brings in much of cia, which a script should not wait for at its start.
            from cia_cli.recording.trainer.watch import Watch

            earlier, self._watch = self._watch, None
            self._watch = Watch(self._out, self._most, earlier)
            if recorder := self._watch.recorder:
                self.folder, self.problems = recorder.folder, recorder.problems
        except Exception as error:
            self.problems = [f"Nothing is recorded: {error}."]
            logging.getLogger("cia").warning("cia: %s", *self.problems)

    def on_save(self, *given: Any, **named: Any) -> None:
        if self._watch:
            self._watch.note_checkpoint()

    def on_train_end(self, *given: Any, **named: Any) -> None:
        watch, self._watch = self._watch, None
        if watch:
            # It notes its own failures. A run that it could not close fails its premise too.
            with suppress(Exception):
                watch.finish()
