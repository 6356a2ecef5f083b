"""Made-up records and small models, handed over as weights or as a table of predictions.

Each function writes into the working directory, and gives arguments for `cia_cli.audit`.
"""

import inspect

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from safetensors.torch import save_model
from torch import nn


def blobs(rows, seed=0, spread=0.3):
    """Ten overlapping classes in 64 numbers. Every seed draws from the same ten."""
    rng, centres = np.random.default_rng(seed), np.random.default_rng(77).normal(size=(10, 64))
    labels = rng.integers(10, size=rows)
    return (spread * centres[labels] + rng.normal(size=(rows, 64))).astype(np.float32), labels


def fitted(factory, inputs, labels, epochs=30, rate=0.003, decay=0.0, smoothing=0.0, seed=0):
    torch.manual_seed(seed)
    model, inputs, labels = factory(), torch.tensor(inputs), torch.tensor(labels)
    steps = torch.optim.Adam(model.parameters(), rate, weight_decay=decay)
    for rows in (b for _ in range(epochs) for b in torch.randperm(len(labels)).split(100)):
        steps.zero_grad()
        outputs = model(inputs[rows])
        nn.functional.cross_entropy(outputs, labels[rows], label_smoothing=smoothing).backward()
        steps.step()
    return model.eval()


def logits(model, inputs):
    return model(torch.tensor(inputs)).detach().double().numpy()


def accuracy(model, inputs, labels):
    return float((logits(model, inputs).argmax(axis=1) == labels).mean())


def records(factory, inputs, labels, members, **columns):
    """The first `members` rows are the members. A column may be for those alone."""
    for name, rows in (("in", slice(members)), ("out", slice(members, None))):
        further = {key: each[rows] for key, each in columns.items() if len(each[rows])}
        np.savez(f"{name}.npz", x=inputs[rows], y=labels[rows], **further)
    model = f"{inspect.getfile(factory)}:{factory.__name__}"
    return {"model": model, "members": "in.npz", "non_members": "out.npz"}


def weights(model, factory, inputs, labels, members, **columns):
    save_model(model, "model.safetensors")
    return {"weights": "model.safetensors", **records(factory, inputs, labels, members, **columns)}


def table(name="table.parquet", **columns):
    pq.write_table(pa.table(columns), name)
    return name


def by_class(values, prefix="logit"):
    return {f"{prefix}_{place}": column for place, column in enumerate(values.T)}


def predictions(model, inputs, labels, members, references=(), **columns):
    outputs = by_class(logits(model, inputs))
    for place, reference in enumerate(references, start=1):
        outputs |= by_class(logits(reference, inputs), f"ref{place}_logit")
    known = {"member": np.arange(len(labels)) < members, "label": labels}
    return {"predictions": table(**known | outputs | columns)}


def coin_flips(rng, people, rows_each=1, easy_share=0.0, gain=0.0):
    """The columns of a two-class table. Membership is a coin flip, and adds `gain` to a margin.

    A person's rows are alike, and the site `clinic` has records that the model finds easy.
    """
    person = np.repeat(np.arange(people), rows_each)
    label, member = rng.integers(2, size=(2, people))[:, person]
    sites = rng.choice(["clinic", "east", "west"], people, p=[easy_share, 0.5 - easy_share, 0.5])
    margin = (1 + rng.normal(size=people) + 4 * (sites == "clinic"))[person]
    margin += 0.3 * rng.normal(size=len(person)) + gain * member
    columns = {"member": member, "label": label, "logit": (2 * label - 1) * margin}
    columns |= {"patient_id": person} if rows_each > 1 else {}
    return columns | ({"site": sites[person]} if easy_share else {})
