"""`inversion` beside breaching's Inverting Gradients, on the same updates and for the same time.

It needs `pip install breaching`. Each gets as many iterations as fit into --seconds of processor
time, setting up included, and must find the labels itself. Breaching's figure is the best of three
weights for total variation, each of which has the whole time. It cannot replay momentum, so it
takes a round's update for one gradient.
"""

import argparse
import time
from pathlib import Path
from types import SimpleNamespace

import breaching
import torch

from benchmarks import recovery
from benchmarks.tables import print_table
from cia_cli.base.progress import silent
from cia_cli.kinds.reconstruction import RECONSTRUCTION
from cia_cli.plugin import ReconstructionAttack
from cia_cli.schema.registry import installed
from cia_cli.sources.opening import open_case
from cia_plugins.reconstruction import InversionOptions
from cia_plugins.reconstruction.inversion import attack as ours

WEIGHTS = (0.2, 0.05, 0.01)


def theirs(context, options):
    weight = f"regularization.total_variation.scale={options.smoothness}"
    config = breaching.get_attack_config(
        "invertinggradients", [f"optim.max_iterations={options.iterations}", weight]
    )
    network, shape = context.network(context.start), context.own_records.stored.shape[1:]
    setup = {"dtype": torch.float, "device": torch.device("cpu")}
    attacker = breaching.attacks.prepare_attack(network, torch.nn.CrossEntropyLoss(), config, setup)
    data = SimpleNamespace(shape=shape, mean=[0.5] * 3, std=[0.5] * 3, modality="vision")
    sent = {"parameters": list(network.parameters()), "buffers": [], "metadata": data}
    gradients = [context.change[name] / context.reach for name, _ in network.named_parameters()]
    known = {"num_data_points": context.count, "labels": None, "local_hyperparams": None}
    shared = {"gradients": gradients, "buffers": None, "metadata": known}
    return attacker.reconstruct([sent], [shared], {})[0]["data"]


def measured(run, code, seconds, **given):
    """The mean PSNR and the seconds taken. Two short trials tell how many iterations fit."""
    case, taken = open_case(run, None, None, silent), []

    def timed(context, iterations):
        began = time.process_time()
        guesses = code(context, InversionOptions(iterations=iterations, **given))
        taken.append(time.process_time() - began)
        return guesses

    def within_budget(context, _):
        for iterations in (2, 10, 40):
            timed(context, iterations)
        each = (taken[2] - taken[1]) / 30
        return timed(context, int(40 + (seconds - taken[2]) / each))

    like = installed().find(ReconstructionAttack, "inversion")
    spec = ReconstructionAttack(**vars(like) | {"code": within_budget})
    (document,) = RECONSTRUCTION.judge(case, spec, RECONSTRUCTION.call(case, spec))
    return document.reconstruction.similarity.value, taken[-1]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pictures", default="cifar10", help="as for cia fl train --data")
    parser.add_argument("--out", type=Path, default=Path("runs/recovery"))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=15)
    options = recovery.OPTIONS = parser.parse_args()
    rows = []
    for name, settings in list(recovery.UNDEFENDED.items())[:4]:
        run = recovery.trained_on(options.pictures, name, settings)
        peer = max(measured(run, theirs, options.seconds, smoothness=w) for w in WEIGHTS)
        both = measured(run, ours, options.seconds), peer
        rows.append([name, *(f"{psnr:.1f} dB in {took:.0f} s" for psnr, took in both)])
        print(*rows[-1], flush=True)
    print_table(["Update", "Ours", "Breaching"], rows)
