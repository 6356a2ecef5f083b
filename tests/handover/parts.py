"""Models of which only a part is federated, and recordings that are written without training."""

import inspect
from pathlib import Path

import numpy as np
import torch
from torch import nn

import cia_cli
from cia_cli.base.progress import silent
from cia_cli.sources.opening import open_case
from tests.handover.recordings import MEMBERS, NAMES, noisy_digits


def layers():
    return nn.Sequential(
        nn.Linear(64, 48), nn.ReLU(), nn.Linear(48, 48), nn.ReLU(), nn.Linear(48, 10)
    )


def random_base():
    model = layers()
    model[:3].requires_grad_(False)
    return model


def same_each_time(factory):
    with torch.random.fork_rng([]):
        torch.manual_seed(5)
        return factory()


def fixed_base():
    return same_each_time(random_base)


def fixed_and_unfrozen():
    return same_each_time(layers)


def adapted():
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=4, target_modules=["body.0", "body.2"], modules_to_save=["head"])
    return get_peft_model(HeadFirst(), config)


class HeadFirst(nn.Module):
    """Its head is first in the state dict, and last in what peft saves."""

    def __init__(self):
        super().__init__()
        self.head, self.body = nn.Linear(48, 10), layers()[:4]

    def forward(self, inputs):
        return self.head(self.body(inputs))


def fixed_adapted():
    return same_each_time(adapted)


def tied():
    model = layers().insert(4, nn.Linear(48, 48))
    model[4].weight = model[2].weight
    return model


def moved(model, seed):
    """Takes a step in each trainable tensor, as training would."""
    generator = torch.Generator().manual_seed(seed)
    for tensor in filter(lambda each: each.requires_grad, model.parameters()):
        tensor.data += 0.05 * torch.randn(tensor.shape, generator=generator)
    return model


def whole(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def record(model, shared=whole, sent=None, released=None, folder="run", **options):
    """Two rounds of two clients. Returns each round's true start, local models and result."""
    rounds, sent = [], sent or (lambda local, start: shared(local))
    with cia_cli.Recorder(folder) as recorder:
        for number in range(2):
            recorder.start_round(shared(model))
            start, states = whole(model), []
            for place, client in enumerate(NAMES[:2]):
                model.load_state_dict(start)
                states.append(whole(moved(model, 2 * number + place)))
                recorder.add_update(client, sent(model, start), **options)
            model.load_state_dict({n: (states[0][n] + states[1][n]) / 2 for n in start})
            recorder.end_round((released or shared)(model))
            rounds.append([start, *states, whole(model)])
    assert recorder.problems == []
    return rounds


def opened(factory, run="run", **settings):
    """The case, for a model that has learnt nothing."""
    (inputs, labels), files = noisy_digits(), (Path("in.npz"), Path("out.npz"))
    np.savez(files[0], x=inputs[:MEMBERS], y=labels[:MEMBERS])
    np.savez(files[1], x=inputs[MEMBERS:900], y=labels[MEMBERS:900])
    settings = {key.replace("__", "."): value for key, value in settings.items()}
    settings |= {"records.members": "in.npz", "records.non_members": "out.npz"}
    model = f"{inspect.getfile(factory)}:{factory.__name__}"
    return open_case(run, None, {"model.name": model, "records.accuracy": 0.1} | settings, silent)


def as_read(case):
    return [[r.start(), *(u.load() for u in r.updates), r.result()] for r in case.rounds]
