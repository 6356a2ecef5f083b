"""Every method on 200 + 200 pictures of which the default testbed's model saw none.

python benchmarks/t2i_null.py TESTBED CALIBRATION
"""

import json
import sys
import tempfile
from pathlib import Path

from scipy import stats

from cia_cli import t2i
from cia_cli.base.hashing import digest
from cia_cli.diffusion.prompts import TEMPLATE
from cia_cli.diffusion.testbed.parts import NAMES
from cia_cli.diffusion.testbed.pictures import TestbedOptions, deal, embedded_pictures
from cia_cli.display import t2i as display
from cia_cli.display.console import show
from cia_cli.workflows.t2i.testbed import write_pictures


def write_unseen(testbed: Path, folder: Path, each: int) -> None:
    """Pictures that trained neither the denoiser nor the autoencoder, under unused captions."""
    made, pictures = json.loads((testbed / "testbed.json").read_text()), embedded_pictures()
    assert made["pictures"] == digest(pictures), "the testbed was made from other pictures"
    unused = deal(len(pictures), TestbedOptions(**made["testbed"]), made["seed"])["unused"]
    assert len(unused) >= 2 * each
    for name, rows in (("members", unused[:each]), ("non-members", unused[each : 2 * each])):
        names = {NAMES[-1 - row]: row for row in rows}
        write_pictures(
            folder / name, {n: (pictures[r], f"{TEMPLATE} {n}") for n, r in names.items()}
        )


def chance_of(auc: float, each: int) -> float:
    """The two-sided p-value of an AUC between two sets of `each` from one source."""
    spread = ((2 * each + 1) / (12 * each**2)) ** 0.5
    return float(2 * stats.norm.sf(abs(auc - 0.5) / spread))


def main(testbed: str, calibration: str, each: int = 200) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_unseen(Path(testbed), folder, each)
        found = t2i.evaluate(folder / "members", folder / "non-members", calibration=calibration)
    show(display.evaluation(found))
    for result in found.methods:
        corrected = min(1, len(found.methods) * chance_of(result.auc.value, each))
        print(f"{result.method:11} Bonferroni p = {corrected:.2f}")


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2])
