"""A user's own federation: a plain loop on a table whose labels it learns by heart."""

import copy

import numpy as np
import pyarrow as pa
import torch
from pyarrow import csv
from torch import nn

from tests.samples import noisy_table
from tests.user_models import wide

SITES = ("north", "south", "=west")
TABLE = noisy_table(1200).append_column("site", [np.resize(SITES, 1200)])
INPUTS = torch.tensor(np.stack([TABLE[f"x{n}"].to_numpy() for n in range(24)], 1)).float()
LABELS = torch.tensor(TABLE["label"].to_numpy())
MEMBERS = 300


def write(path, rows, table=TABLE):
    csv.write_csv(table.take(pa.array(rows)), path)
    return path


def local_model(model, site):
    local, rows = copy.deepcopy(model), torch.arange(SITES.index(site), MEMBERS, len(SITES))
    optimiser = torch.optim.SGD(local.parameters(), lr=0.1, momentum=0.9)
    for batch in torch.cat([rows[torch.randperm(len(rows))] for _ in range(5)]).split(25):
        optimiser.zero_grad()
        nn.functional.cross_entropy(local(INPUTS[batch]), LABELS[batch]).backward()
        optimiser.step()
    return local


def accuracy(model):
    return (model(INPUTS[MEMBERS:]).argmax(dim=1) == LABELS[MEMBERS:]).float().mean().item()


def federate(recorder=None, rounds=5, seen=lambda site, model: model, reports=True):
    torch.manual_seed(0)
    model = wide()
    for _ in range(rounds):
        if recorder:
            recorder.start_round(model.state_dict())
        states = []
        for site in SITES:
            local = local_model(model, site)
            states.append(local.state_dict())
            if recorder:
                recorder.add_update(site, seen(site, local), count=100)
        model.load_state_dict({name: sum(s[name] for s in states) / 3 for name in states[0]})
        if recorder:
            recorder.end_round(model, accuracy=accuracy(model) if reports else None)
    if recorder:
        recorder.close()
    return model
