"""Crops and flips of whole batches."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision.transforms import v2
from torchvision.tv_tensors import Image, Mask

from cia_cli.base.runtime import Runtime
from cia_cli.base.settings import RuntimeOptions
from cia_cli.core.records import IGNORED, Records
from cia_cli.training.augmentation import augmented, possible_views

CPU = Runtime.create(RuntimeOptions(device="cpu"))


def scenes(count):
    with CPU.seeded(1):
        pictures = torch.randint(256, (count, 3, 17, 40), dtype=torch.uint8)
        return Records(pictures, torch.randint(5, (count, 17, 40), dtype=torch.int16))


@pytest.mark.parametrize("name", ["flip", "crop-flip"])
@pytest.mark.parametrize("count", [1, 70])
def test_a_batch_gets_the_draws_that_torchvision_gives_its_records_in_turn(name, count):
    batch = scenes(count)
    crop = v2.RandomCrop((17, 40), [5, 2], fill={Mask: IGNORED, "others": 0})
    transform = v2.Compose([crop] * (name == "crop-flip") + [v2.RandomHorizontalFlip()])
    with CPU.seeded(0):
        pairs = zip(map(Image, batch.stored), map(Mask, batch.labels), strict=True)
        pictures, masks = zip(*(transform(*pair) for pair in pairs), strict=True)
        following = torch.rand(3)
    with CPU.seeded(0):
        views = augmented(name, batch)
        assert torch.equal(torch.rand(3), following)
    assert torch.equal(views.stored, torch.stack(pictures))
    assert torch.equal(views.labels, torch.stack(masks))


@pytest.mark.parametrize("name", ["flip", "crop-flip"])
def test_the_possible_views_are_those_that_training_draws(name):
    batch, state = scenes(2), torch.get_rng_state()
    views = [view(batch) for view in possible_views(name, batch, 0)]
    assert torch.equal(torch.get_rng_state(), state)
    assert len(views) == len({view.fingerprint for view in views})
    with CPU.seeded(7):
        drawn = augmented(name, batch[torch.zeros(20 * len(views), dtype=int)])
    assert set(drawn.hashes) == {view.hashes[0] for view in views}


class Counting(TorchDispatchMode):
    operations = 0

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.operations += 1
        return op(*args, **kwargs or {})


def test_the_operations_do_not_grow_with_the_batch():
    counts = []
    for batch in (scenes(2), scenes(64)):
        with Counting() as counting:
            augmented("crop-flip", batch)
            possible_views("crop-flip", batch, 0)[0](batch)
        counts.append(counting.operations)
    assert counts[0] == counts[1]
