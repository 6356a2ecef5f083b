"""Keeps the libraries from fetching kernels from the hub, which are remote code."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from typing import NoReturn
from unittest.mock import patch

_SWITCH = "USE_HUB_KERNELS"
# Some layers and quantised formats ask for a kernel by name, whatever the switch says.
_FETCHERS = {"transformers.integrations.hub_kernels": "get_kernel_hub", "kernels": "get_kernel"}


@contextmanager
def switched_off() -> Iterator[None]:
    """A model that transformers loads in this block keeps torch's own layers, on any device."""
    before, os.environ[_SWITCH] = os.environ.get(_SWITCH), "NO"
    try:
        yield
    finally:
        os.environ.pop(_SWITCH, None)
        os.environ.update({} if before is None else {_SWITCH: before})


@contextmanager
def refused() -> Iterator[None]:
    """Asking for a kernel by name fails too. After the block, the process is as it was."""
    with switched_off(), ExitStack() as patches:
        for module, name in _FETCHERS.items():
            # Without the package `kernels`, nothing can fetch one.
            with suppress(ImportError, AttributeError):
                patches.enter_context(patch.object(import_module(module), name, _refuse))
        yield


def _refuse(name: str, *_: object, **__: object) -> NoReturn:
    raise ImportError(f"it needs the kernel {name} from the hub, and remote code is never run")
