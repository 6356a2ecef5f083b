"""Spares each Python process of the tests the work that no test can see.

pytest loads this file first, and `tests/conftest.py` puts it on the path of the programs it starts.
"""

import atexit
import gc
import os

# Importing the libraries makes a million objects, and hardly any garbage.
gc.set_threshold(50_000)
# The collections at exit would walk all of those several times.
atexit.register(gc.freeze)
# Only a power cut shows whether a file has reached the disk. A killed process loses nothing.
os.fsync = lambda descriptor: None
