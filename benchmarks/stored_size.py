"""The disk that a head-only job takes: ResNet-18, 4 clients, 3 rounds, simulated and recorded.

python -m benchmarks.stored_size
"""

import tempfile
from pathlib import Path

import torch
from torchvision.models import resnet18

import cia_cli

CLIENTS, ROUNDS = 4, 3


def simulate(out):
    settings = {"model.name": "resnet18", "training.train_only": ["fc"], "split.members": 80}
    settings |= {"split.test": 40, "federation.clients": CLIENTS, "federation.rounds": ROUNDS}
    cia_cli.train(settings=settings | {"training.local_epochs": 1}, out=out)


def record(out):
    """The clients send whole models, and the server averages every tensor."""
    model = resnet18(num_classes=10).state_dict()
    with cia_cli.Recorder(out) as recorder:
        for _ in range(ROUNDS):
            recorder.start_round(model)
            mean = dict.fromkeys(model, 0)
            for client, share in enumerate((0.1, 0.2, 0.3, 0.4)):
                head = {n: torch.randn_like(t) for n, t in model.items() if n.startswith("fc.")}
                recorder.add_update(client, local := model | head, count=share)
                mean = {name: mean[name] + share * local[name] for name in model}
            model = {name: mean[name].to(each.dtype) for name, each in model.items()}
            recorder.end_round(model)


if __name__ == "__main__":
    for job in (simulate, record):
        with tempfile.TemporaryDirectory() as folder:
            job(Path(folder, "run"))
            files = list(Path(folder).glob("run/rounds/*/*.safetensors"))
            base, rest = (
                sum(file.stat().st_size for file in files if (file.stem == "base") == is_base)
                for is_base in (True, False)
            )
            print(f"{job.__name__}: {base / 2**20:.1f} MiB once, {rest / 2**10:,.0f} KiB besides")
