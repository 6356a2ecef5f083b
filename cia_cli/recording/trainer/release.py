"""What a training publishes: its last or best model, the name of its base, and its checkpoints."""

import json
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import metadata_save

from cia_cli.base.hub import ADAPTER, CONFIG
from cia_cli.models.saved import copy_description, entries_of, is_adapter, read_weights
from cia_cli.recording.recorder import Recorder
from cia_cli.recording.trainer.batches import Record
from cia_cli.runs.fed_rows import LABELS, SAVED
from cia_cli.schema.manifest import Trained

_WEIGHTS = "*.safetensors*"


class ReleaseRecorder(Recorder):
    """A run of published models, with a round for each."""

    def __init__(self, out: str | Path | None, source: str) -> None:
        super().__init__(out, source=source)
        self.describe(Trained())

    def describe(self, trained: Trained) -> None:
        if self._writer and (recording := self._writer.manifest.recording):
            known = {"view": "model", "trained": trained}
            self._writer.amend(recording=recording.model_copy(update=known))

    def publish(self, checkpoints: Sequence[Path], release: Path, base: str | None) -> None:
        """It takes the weights out of the folder `release`."""
        assert self.folder is not None
        assert self._writer is not None
        # The script has yet to save its own model.
        self._budget.limit = shutil.disk_usage(self.folder).free // 2
        start = None
        for folder in (*checkpoints, release):
            result = read_weights(folder)
            self.start_round(start or result)
            self.end_round(start := result)
        if len(self._writer.markers) <= len(checkpoints):
            self.note_problem("Not every checkpoint is recorded.")
        copy_description(release, saved := self.folder / SAVED)
        # Where there is no base, the model is built from these.
        for file in release.glob(_WEIGHTS):
            file.replace(saved / file.name)
        if base and is_adapter(saved):
            config = entries_of(saved / ADAPTER) | {"base_model_name_or_path": base}
            (saved / ADAPTER).write_text(json.dumps(config, indent=2))
        elif base:
            metadata_save(saved / "README.md", {"base_model": base})


def base_of(network: Any) -> str | None:
    """What the model was loaded from, in a form that holds from any directory."""
    if not (name := str(network.name_or_path)) or not Path(name).is_dir():
        return name or None
    # A checkpoint, or the folder of one, has met the records already.
    has_trained = (Path(name) / "trainer_state.json").exists() and (Path(name) / CONFIG).exists()
    return None if has_trained else str(Path(name).resolve())


def checkpoints_in(folder: Path) -> dict[int, Path]:
    """By their steps."""
    names = (re.fullmatch(r"checkpoint-(\d+)", each.name) for each in folder.glob("checkpoint-*"))
    return {int(name[1]): folder / name[0] for name in names if name}


def copy_model(checkpoint: Path, to: Path) -> None:
    to.mkdir(parents=True, exist_ok=True)
    for pattern in (CONFIG, ADAPTER, _WEIGHTS):
        for file in checkpoint.glob(pattern):
            shutil.copyfile(file, to / file.name)


def losses_on(model: Any, records: Sequence[Record], device: torch.device) -> tuple[float, ...]:
    """By the model in memory, so that an audit can tell whether it has loaded the same one."""
    labels = records[0].get(LABELS)
    # Only a loss over classes is defined alike in transformers and in an audit.
    if labels is None or labels.dtype.kind != "i" or labels.ndim > 1:
        return ()
    with _evaluating(model):
        return tuple(float(model(**_batch_of(each, device)).loss) for each in records)


def _batch_of(record: Record, device: torch.device) -> dict[str, torch.Tensor]:
    batch = {name: torch.tensor(values, device=device)[None] for name, values in record.items()}
    return {name: each if each.is_floating_point() else each.long() for name, each in batch.items()}


@contextmanager
def _evaluating(model: torch.nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode
