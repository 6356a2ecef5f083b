"""Does `--defence dp-sgd` work as it comes?

python -m benchmarks.dp_sgd gate [SEED ...]      an honest epsilon of 1 must pass server.tpr=0.15
python -m benchmarks.dp_sgd accuracy [SEED ...]  the accuracy on the digits at each epsilon

The seeds are 0 to 4 unless given. The seed `none` trains with secret noise.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import cia_cli

GATE = (
    "audit --profile digits --defence dp-sgd --set defence.dp-sgd.epsilon=1 --canaries 200 "
    "--fail-above server.tpr=0.15 --json"
)
EPSILONS = (1, 8, 30)


def gate(seed, folder):
    command = [sys.executable, "-m", "cia_cli", *GATE.split(), "--out", str(folder / "run")]
    command += [] if seed == "none" else ["--seed", seed]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if not done.stdout:
        sys.exit(done.stderr)
    audit = json.loads(done.stdout)
    bound = audit["epsilon"]
    return (
        f"exit {done.returncode}, the TPR's upper end {audit['gate'][0]['upper_end']:.3f}, "
        f"epsilon {bound['lower']:.2f} to {bound['claimed']:.3f}, cap {bound['tpr_cap']:.4f}"
    )


def accuracy(seed, folder):
    def at(epsilon):
        settings = {"defence.dp-sgd.epsilon": epsilon}
        settings |= {} if seed == "none" else {"seed": int(seed)}
        trained = cia_cli.train("digits", settings=settings, out=folder / str(epsilon))
        return f"epsilon {epsilon}: {trained.test_accuracy.value:.1%}"

    return ", ".join(map(at, EPSILONS))


if __name__ == "__main__":
    measure = {"gate": gate, "accuracy": accuracy}[sys.argv[1]]
    for seed in sys.argv[2:] or "01234":
        with tempfile.TemporaryDirectory() as folder:
            print(f"seed {seed}: {measure(seed, Path(folder))}", flush=True)
