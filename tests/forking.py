"""Runs a program in a fork of this process, which spares it the seconds that its imports take."""

import multiprocessing
import signal
import sys
import warnings


def forked(main, *arguments, output=None):
    """Starts `main` with that command line. `output` is a descriptor for all that it prints."""

    def program():
        # A shell starts its background jobs deaf to Ctrl-C.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.argv = ["program", *map(str, arguments)]
        if output is not None:
            sys.stdout = sys.stderr = open(output, "w", buffering=1, encoding="utf-8")  # noqa: PTH123, SIM115
        main()

    process = multiprocessing.get_context("fork").Process(target=program)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        process.start()
    return process
