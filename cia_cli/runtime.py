"""The one place that knows the hardware."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from accelerate import PartialState

from cia_cli.settings import RuntimeOptions


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    batch_size: int

    @classmethod
    def create(cls, options: RuntimeOptions | None = None) -> "Runtime":
        options = options or RuntimeOptions()
        device = torch.device("cpu") if options.device == "cpu" else PartialState().device
        if device.type == "cuda":
            # A resumed run must repeat its kernels, and TF32 would blur small losses.
            torch.backends.cudnn.deterministic = True
            torch.backends.cudnn.allow_tf32 = False
        return cls(device, options.batch_size)

    @property
    def accelerated(self) -> bool:
        return self.device.type != "cpu"

    @property
    def half_dtype(self) -> torch.dtype:
        """The type for work that is safe in half precision: float32 where that gains nothing."""
        return torch.float16 if self.device.type == "cuda" else torch.float32

    @property
    def precision(self) -> str:
        """The arithmetic, for cache keys: results differ in their last digits between devices."""
        return f"float32 on {self.device.type}"

    @property
    def description(self) -> str:
        if self.device.type == "cuda":
            return torch.cuda.get_device_name(self.device)
        if self.accelerated:
            return self.device.type
        return f"cpu, {torch.get_num_threads()} thread(s)"

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """Seeds torch's global generators inside the block, and restores them after it."""
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            torch.manual_seed(seed)
            yield
