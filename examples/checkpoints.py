"""A plugin with a new source and a new check.

    cia audit FOLDER --plugin examples/checkpoints.py --model net.py:Net \\
        --members train.csv --non-members test.csv

The source reads a folder of step-N.safetensors files, so that the audit attacks every published
checkpoint. The check lets no gate pass unless each class has members that were scored.
"""

from itertools import pairwise

import numpy as np
from safetensors.torch import load_file

from cia_cli.plugin import Premise, Source, hookimpl


def steps_in(folder):
    return sorted(folder.glob("step-*.safetensors"), key=lambda path: int(path.stem[5:]))


class Checkpoints(Source):
    name = "a folder of checkpoints"

    def takes(self, path):
        return len(steps_in(path)) > 1

    def record(self, path, recorder):
        for before, after in pairwise(steps_in(path)):
            recorder.start_round(load_file(before))
            recorder.end_round(load_file(after))

    def premises(self, case):
        cause = "whoever has the model has its checkpoints too"
        remedy = "Put the limit on the adversary aggregate, which reads them."
        yield Premise.of("view", "open", cause, remedy, adversaries=("model",))


def every_class(inspection):
    case = inspection.case
    if case.task.form.one_class:
        members, others = (case.records("evaluate", member=m).labels for m in (True, False))
        if lacking := len(np.setdiff1d(others, members)):
            cause = f"{lacking} of the classes have no member that was scored"
            yield Premise.of("size", "open", cause, "Give members of every class.")


@hookimpl
def register_sources():
    return [Checkpoints()]


@hookimpl
def register_checks():
    return [every_class]
