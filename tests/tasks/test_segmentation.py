"""A class for each pixel."""

import io
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image
from sklearn.metrics import jaccard_score
from torch import nn

import cia_cli
from cia_cli.base.errors import InputError
from cia_cli.core.records import Records
from cia_cli.data.sources import load_dataset
from cia_cli.schema.profile import load_profile
from cia_cli.tasks.catalogue import task_named
from cia_cli.training.augmentation import augmented
from tests.samples import save

TASK = task_named("segmentation")


def files(arrays, kind="PNG"):
    for array in arrays:
        Image.fromarray(array).save(file := io.BytesIO(), kind)
        yield file.getvalue()


def scenes(count, seed=0):
    """Noise with a brighter square, which the mask marks."""
    rng, masks = np.random.default_rng(seed), np.zeros((count, 8, 8), np.uint8)
    for mask, (row, column) in zip(masks, rng.integers(0, 5, (count, 2)), strict=True):
        mask[row : row + 4, column : column + 4] = 1
    return (rng.integers(0, 200, (count, 8, 8, 3)) + 40 * masks[..., None]).astype(np.uint8), masks


def saved(pictures, masks, name="scenes", kind="PNG"):
    table = pa.table({"image": list(files(pictures)), "label": list(files(masks, kind))})
    return str(save(table, Path(f"{name}.parquet")))


def loaded(*given, **named):
    return load_dataset(load_profile("digits", {"data.source": saved(*given, **named)}), TASK)


def test_the_summary_gives_torchs_loss_and_scikit_learns_iou():
    torch.manual_seed(0)
    logits, masks = torch.randn(5, 3, 6, 6), torch.randint(3, (5, 6, 6))
    masks[0, :2] = -100
    summary = TASK.forward(nn.Identity(), Records(logits, masks))
    losses = [
        float(nn.functional.cross_entropy(a[None], b[None]))
        for a, b in zip(logits, masks, strict=True)
    ]
    iou = jaccard_score(masks[masks >= 0], logits.argmax(dim=1)[masks >= 0], average="macro")

    assert TASK.losses(summary, masks).tolist() == pytest.approx(losses)
    assert TASK.quality(summary, masks) == pytest.approx(iou)


def test_masks_are_read_as_people_save_them():
    pictures, masks = scenes(30)
    colours = np.array([[0, 0, 0], [128, 0, 0]], np.uint8)[masks]
    outlined = np.where(np.eye(8, dtype=bool), 255, masks).astype(np.uint8)

    for form in (masks, masks * 255, masks.astype(bool), colours):
        assert np.array_equal(loaded(pictures, form).records.labels, masks)
    assert loaded(pictures, colours).classes == ("0", "#800000")
    assert np.array_equal(loaded(pictures, outlined).records.labels < 0, outlined == 255)
    with pytest.raises(InputError, match="JPEG"):
        loaded(pictures, masks * 255, kind="JPEG")


def test_a_folder_pairs_pictures_and_masks_by_name():
    pictures, masks = scenes(12)
    for part, arrays, ending in (("images", pictures, ".bmp"), ("masks", masks, "_mask.png")):
        Path("data", part).mkdir(parents=True)
        for number, array in enumerate(arrays):
            Image.fromarray(array).save(f"data/{part}/{number}{ending}")
    profile, order = load_profile("digits", {"data.source": "data"}), sorted(range(12), key=str)
    records = load_dataset(profile, TASK).records

    assert np.array_equal(records.stored.permute(0, 2, 3, 1), pictures[order])
    assert np.array_equal(records.labels, masks[order])
    Path("data/masks/7_mask.png").unlink()
    with pytest.raises(InputError, match=r"7\.bmp has no mask"):
        load_dataset(profile, TASK)


def test_a_mask_moves_with_its_picture():
    masks = torch.from_numpy(scenes(20)[1])
    views = augmented(
        "crop-flip", replace(Records.unlabelled(masks[:, None]), labels=masks.short())
    )

    assert torch.equal(views.stored[:, 0], views.labels.clamp_min(0))
    assert (views.labels < 0).any()
    assert not torch.equal(views.stored[:, 0], masks)


@pytest.mark.slow
def test_the_server_finds_members_and_no_others():
    settings = {"task": "segmentation", "data.source": saved(*scenes(240)), "split.members": 45}
    settings |= {"federation.rounds": 1, "federation.clients": 3, "training.local_epochs": 2}
    document = cia_cli.audit(settings=settings, only="trajectory")
    sides = {n: saved(*scenes(100, seed), n) for seed, n in ((1, "members"), (2, "non_members"))}
    unseen = cia_cli.audit(document.run, **sides, only="trajectory", quick=True)

    assert document.quality == "mean IoU"
    assert document.adversaries[-1].strongest.auc.low > 0.8
    assert document.adversaries[-1].control.outcome == "found"
    assert abs(unseen.adversaries[-1].strongest.auc.value - 0.5) < 0.12
