"""A preprocessing may give whole numbers one by one, such as the ids for an embedding."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from torch import nn

from cia_cli import audit
from cia_cli.schema.documents.recovery import AttributeDocument
from tests.samples import save


def as_dict(row):
    return {"user": row["u"], "item": row["i"]}


def as_tuple(row):
    return row["u"], row["i"]


def beside_an_array(row):
    return row["u"], np.array([row["i"]])


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.users, self.items, self.head = (
            nn.Embedding(50, 8),
            nn.Embedding(50, 8),
            nn.Linear(8, 2),
        )

    def forward(self, user, item):
        return self.head(self.users(user) * self.items(item.flatten()))


@pytest.mark.parametrize("function", ["as_dict", "as_tuple", "beside_an_array"])
def test_ids_reach_the_model_one_for_each_record(function):
    user, item, label = np.random.default_rng(0).integers([50, 50, 2], size=(400, 3)).T
    settings = {
        "data.source": str(save(pa.table({"u": user, "i": item, "label": label}), Path("t"))),
        "data.preprocess": f"{__name__}:{function}",
        "model.name": f"{__name__}:Recommender",
        "federation.rounds": 2,
        "federation.clients": 2,
        "attack.sensitive": ["i"],
    }
    audited = audit(settings=settings, only=["loss", "trajectory", "embedding-words"])
    assert not any(each.failed for each in audited.skipped)
    assert any(isinstance(each, AttributeDocument) for each in audited.attacks)
    assert audited.server.strongest.auc.low > 0.6
