"""Measures speed and memory, each beside its baseline, and prints a Markdown table.

    python -m benchmarks --data CIFAR10 [LINE ...]

CIFAR10 is a folder with train.parquet and test.parquet. With no LINE it runs all that suit the
machine. A line for a GPU also runs on a CPU, if it is named.
"""

import argparse
from pathlib import Path

from benchmarks.lines import federation, shadows, signals, whole
from benchmarks.tables import print_table
from cia_cli.base.runtime import Runtime
from cia_cli.base.settings import parse_assignments

FOR_A_GPU = {
    "stacked-federation": federation.stacked,
    "stacked-shadows": shadows.stacked,
    "gradients": signals.gradients,
    "ti-ga": signals.ti_ga,
    "paper-table": whole.paper_table,
}
LINES = FOR_A_GPU | {
    "federation": federation.on_cpu,
    "shadow-attack": shadows.against_art,
    "many-clients": whole.many_clients,
    "ten-times": whole.ten_times,
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("lines", nargs="*", metavar="LINE", help=", ".join(LINES))
parser.add_argument("--data", required=True)
parser.add_argument("--rounds", type=int, default=2, help="of the paper's 20")
parser.add_argument("--records", type=int, default=10_000, help="for the gradient signals")
parser.add_argument("--testbed", type=Path, help="for ti-ga; without it, one is trained")
parser.add_argument("--peers", type=Path, default=Path("runs/peers"), help="their environments")
parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
options = parser.parse_args()
if unknown := set(options.lines) - set(LINES):
    parser.error(f"there is no line {unknown.pop()}")
options.settings, options.runtime = parse_assignments(options.set), Runtime.create()

rows = []
for name in options.lines or LINES:
    if name in FOR_A_GPU and not (options.lines or options.runtime.accelerated):
        rows.append([name, "", "", "not measured: there is no GPU", ""])
    else:
        rows += LINES[name](options)
print(f"On {options.runtime.description}\n")
print_table(["Work", "Baseline", "It took", "cia took", "As fast"], rows)
