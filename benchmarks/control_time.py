"""The positive controls' share of an audit's time, training aside.

python -m benchmarks.control_time [PROFILE]
"""

import sys
import tempfile
import time
from contextlib import chdir

import cia_cli
from cia_cli.kinds.audit import adversary

seconds = []


def timed(control):
    def run(*given):
        started = time.perf_counter()
        result = control(*given)
        seconds.append(time.perf_counter() - started)
        return result

    return run


if __name__ == "__main__":
    adversary.control_of_model = timed(adversary.control_of_model)
    adversary.control_of_rounds = timed(adversary.control_of_rounds)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        run = cia_cli.train(sys.argv[1] if sys.argv[1:] else "digits").run
        audit = timed(cia_cli.audit)(run)
    *controls, whole = seconds
    print(f"Audit {whole:.1f} s. The controls add {sum(controls) / (whole - sum(controls)):.0%}.")
    print({each.name: each.control.outcome for each in audit.adversaries})
