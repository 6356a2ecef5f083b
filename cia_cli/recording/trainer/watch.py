"""Looks on at one training of a trainer, in each of its processes."""

import inspect
import logging
import math
import os
import random
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object
from transformers import Trainer
from transformers.utils import logging as their_logging

from cia_cli.base.files import runs_root, user_path
from cia_cli.core.records import MASK
from cia_cli.data.encoders.token_rows import IDS
from cia_cli.recording.trainer import release
from cia_cli.recording.trainer.batches import kind_of, records_in
from cia_cli.recording.trainer.data_sets import Reader
from cia_cli.recording.trainer.sample import MOST_BYTES, Row, Sample
from cia_cli.recording.trainer.sides import sides_of
from cia_cli.schema.manifest import Trained
from cia_cli.schema.profile import TrainingOptions

_log = logging.getLogger("cia")
_PROBED = 8
_STAGE = "unsorted"


class Watch:
    def __init__(self, out: str | Path | None, most: int, earlier: "Watch | None") -> None:
        """An `earlier` one did not end, as when the trainer tries a smaller batch."""
        self.trainer = trainer = _calling_trainer()
        self.recorder: release.ReleaseRecorder | None = earlier.recorder if earlier else None
        if earlier:
            earlier._leave()
        self._most, self._first_step = most, trainer.state.global_step
        self._fed = Sample(most, MOST_BYTES // trainer.args.world_size)
        self._faults: list[str] = []
        self._saved: set[int] = set()
        self._widths: set[int] = set()
        self._left_padding: int | None = None
        self._own_step = vars(trainer).get("training_step")
        self._step, trainer.training_step = trainer.training_step, self._noting_step
        with self._guarded("Nothing is recorded"), self._leaving_no_trace():
            if trainer.is_world_process_zero() and not self.recorder:
                source = f"a training by {_name_of(trainer)}"
                self.recorder = release.ReleaseRecorder(_unpublished(out, trainer.args), source)
            network = getattr(trainer.model, "get_base_model", lambda: trainer.model)()
            if not hasattr(network, "save_pretrained"):
                raise TypeError("the model is not one of transformers or peft")
            self._kind, self._base = kind_of(network), release.base_of(network)

    def note_checkpoint(self) -> None:
        args, step = self.trainer.args, self.trainer.state.global_step
        self._saved.add(step)
        # The hub's history keeps a checkpoint that the trainer deletes here.
        if args.push_to_hub and args.hub_strategy != "end" and (stage := self._stage):
            with self._guarded(f"The checkpoint of step {step} is not recorded"):
                name = f"checkpoint-{step}"
                release.copy_model(Path(args.output_dir, name), stage / name)

    def finish(self) -> None:
        """Every process must take part in gathering and in saving, whatever has failed in it."""
        self._leave()
        with self._leaving_no_trace(), tempfile.TemporaryDirectory() as elsewhere:
            saved, fed = (self._stage or Path(elsewhere)) / "release", None
            try:
                with self._guarded("The rows are not recorded"):
                    each = gather_object([(self._fed, self._faults)])
                    if not (faults := [fault for _, own in each for fault in own]):
                        fed = Sample.joined([sample for sample, _ in each], self._most)
                    for fault in faults if self.recorder else ():
                        self._note(fault)
                with self._guarded("The model is not recorded"):
                    # Without that argument, the trainer would push the model to the hub.
                    self.trainer.save_model(str(saved), _internal_call=True)
                if self._stage:
                    self._store(saved, fed)
            finally:
                if stage := self._stage:
                    shutil.rmtree(stage, ignore_errors=True)
                if self.recorder:
                    self.recorder.close()

    def _store(self, saved: Path, fed: Sample | None) -> None:
        recorder, trainer, state = self.recorder, self.trainer, self.trainer.state
        assert recorder is not None
        assert recorder.folder is not None
        is_best = bool(trainer.args.load_best_model_at_end and state.best_model_checkpoint)
        last = state.best_global_step if is_best else state.global_step
        trained = Trained(chosen_by_evaluation=is_best)
        with self._guarded("The model is not recorded"):
            found = release.checkpoints_in(saved.parent)
            found |= release.checkpoints_in(Path(trainer.args.output_dir))
            own = [
                step for step in sorted(found) if step in self._saved or step <= self._first_step
            ]
            trained = trained.model_copy(update={"other_checkpoints": len(found) - len(own)})
            earlier = [found[step] for step in own if not step == last == state.global_step]
            recorder.publish(earlier, saved, self._base)
        with self._guarded("The rows are not recorded"):
            if fed is not None:
                trained = trained.model_copy(update=self._store_rows(recorder.folder, fed, last))
        recorder.describe(trained)

    def _store_rows(self, run: Path, fed: Sample, last_step: int) -> dict[str, Any]:
        """Gives what an audit must know of them."""
        trainer, state = self.trainer, self.trainer.state
        if self._first_step and state.epoch * last_step / state.global_step >= 1:
            last_step = state.global_step  # They all trained before the training was resumed.
        sides = sides_of(Reader(trainer, self._kind), fed, last_step, self._most)
        if self._left_padding is not None and len(self._widths) == 1:
            # Each token then trained at one position, on which a model may depend.
            sides = sides.padded_on_left(max(self._widths), self._left_padding)
        sides.store(run)
        said: dict[str, Any] = {"recipe": _recipe_of(trainer, sides.augmented)}
        if sides.members and not _is_sharded(trainer):
            records = [row.record for row in sides.members[:_PROBED]]
            said["losses"] = release.losses_on(trainer.model, records, trainer.args.device)
        return said

    def _noting_step(self, model: Any, inputs: Mapping[str, Any], *given: Any, **named: Any) -> Any:
        """A callback is shown no batch, and a hook on the model may not get the labels."""
        if not self._faults:
            with self._guarded("The rows are not recorded"):
                self._note_batch(inputs)
        return self._step(model, inputs, *given, **named)

    def _note_batch(self, batch: Mapping[str, Any]) -> None:
        for record in records_in(batch, self._kind):
            self._fed.add(Row(record, self.trainer.state.global_step + 1))
        if IDS in batch and (mask := batch.get(MASK)) is not None and mask.ndim == 2:
            self._widths.add(mask.shape[1])
            for token in batch[IDS][mask[:, 0] == 0, 0][:1].tolist():
                self._left_padding = token

    def _leave(self) -> None:
        if vars(self.trainer).get("training_step") == self._noting_step:
            del self.trainer.training_step
            if self._own_step:
                self.trainer.training_step = self._own_step

    @property
    def _stage(self) -> Path | None:
        """Models wait here for the end, since the run is private. None where nothing is written."""
        return self.recorder.folder / _STAGE if self.recorder and self.recorder.folder else None

    @contextmanager
    def _guarded(self, loss: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._faults.append(f"{loss}: {str(error).rstrip('.') or type(error).__name__}.")
            self._note(self._faults[-1])

    def _note(self, fault: str) -> None:
        if self.recorder:
            self.recorder.note_problem(fault)
        else:
            _log.warning("cia: %s", fault)

    @contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        """Collators and loaders draw random numbers, and cia's loaders quieten transformers."""
        device, states = self.trainer.args.device, (random.getstate(), np.random.get_state())
        verbosity, bars = their_logging.get_verbosity(), their_logging.set_tqdm_hook(None)
        variables, devices = {*os.environ}, [device] * (device.type != "cpu")
        try:
            with torch.random.fork_rng(devices, device_type=device.type):
                yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])
            their_logging.set_verbosity(verbosity)
            their_logging.set_tqdm_hook(bars)
            for name in os.environ.keys() - variables:
                del os.environ[name]


def _calling_trainer() -> Any:
    """A callback is not told of its trainer, which alone has the evaluation set and the batches."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if isinstance(trainer := frame.f_locals.get("self"), Trainer):
            return trainer
    raise TypeError("the callback was not called by a trainer of transformers")


def _unpublished(out: str | Path | None, args: Any) -> str | Path | None:
    """The run holds records, and a trainer pushes all that lies in its folder."""
    run, published = user_path(out or runs_root()).resolve(), Path(args.output_dir).resolve()
    if not run.is_relative_to(published):
        return out
    if not args.push_to_hub:
        _log.warning("cia: %s holds your records, so do not publish it with %s", run, published)
        return out
    beside = published.with_name(f"{published.name}-{run.name}")
    _log.warning("cia: %s is pushed, so this training is recorded in %s", published, beside)
    return beside


def _name_of(trainer: Any) -> str:
    """That of the library's class. A report does not give the user's own names away."""
    libraries = ("transformers.", "trl.")
    return str(
        next(c.__name__ for c in type(trainer).__mro__ if c.__module__.startswith(libraries))
    )


def _is_sharded(trainer: Any) -> bool:
    """Whether a forward pass needs every process."""
    spread = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
    return bool(spread or trainer.is_distributed_loading_by_transformers)


def _recipe_of(trainer: Any, augmented: bool) -> TrainingOptions:
    """Shadow models train until they fit as the target does, so they need no schedule."""
    args, settings = trainer.args, trainer.optimizer.param_groups[0]
    inner = type(getattr(trainer.optimizer, "optimizer", trainer.optimizer)).__name__.lower()
    rate = settings.get("initial_lr") or args.learning_rate
    return TrainingOptions(
        local_epochs=max(math.ceil(trainer.state.epoch), 1),
        batch_size=trainer.get_total_train_batch_size(args),
        optimiser="sgd" if "sgd" in inner else "adam" if inner == "adam" else "adamw",
        weight_decay=settings.get("weight_decay", 0),
        augment="crop-flip" if augmented else "none",
        **({"learning_rate": float(rate)} if rate else {}),
        **({"momentum": settings.get("momentum", 0)} if "sgd" in inner else {}),
    )
