"""Makes the modes of files bind, also where the tests run as root."""

import ctypes
import os
import sys
from contextlib import contextmanager

import pytest

_VERSION = 0x20080522
# Linux's CAP_DAC_OVERRIDE, CAP_DAC_READ_SEARCH and CAP_FOWNER, by which root passes over modes.
_OVER_MODES = 0b1110


@contextmanager
def as_a_plain_user():
    """Root lays those powers down in this thread. It still owns its files, and so can import."""
    if os.geteuid() != 0:
        yield
        return
    if sys.platform != "linux":
        pytest.skip("modes do not bind root")
    system, header = ctypes.CDLL(None), (ctypes.c_uint32 * 2)(_VERSION, 0)
    before, fewer = (ctypes.c_uint32 * 6)(), (ctypes.c_uint32 * 6)()
    assert system.capget(header, before) == system.capget(header, fewer) == 0
    fewer[0] &= ~_OVER_MODES
    assert system.capset(header, fewer) == 0
    try:
        yield
    finally:
        system.capset(header, before)


@contextmanager
def read_only(folder):
    modes = {path: path.stat().st_mode for path in (folder, *folder.rglob("*"))}
    for path, mode in modes.items():
        path.chmod(mode & ~0o222)
    try:
        with as_a_plain_user():
            with pytest.raises(PermissionError):
                (folder / "probe").touch()
            yield
    finally:
        for path, mode in modes.items():
            path.chmod(mode)
