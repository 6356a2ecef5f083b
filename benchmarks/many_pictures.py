"""The peak memory and the time of an audit of many JPEGs of 224 pixels, in a fresh process.

python -m benchmarks.many_pictures [--counts 2000 20000] [--keep DIR] [WAY ...]

The ways are folder, parquet, timm (on Parquet) and preprocess (on folders). The pictures are crops
of scikit-learn's two sample photographs, and the model is a small one that is set by hand.
"""

import argparse
import io
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import nn

SIDE = 224
WAYS = ("folder", "parquet", "timm", "preprocess")


def network():
    """It tells bright pictures from dark ones, so that the audit takes it for a trained model."""
    model = nn.Sequential(nn.AvgPool2d(32), nn.Flatten(), nn.Linear(3 * 7 * 7, 2))
    with torch.no_grad():
        model[2].weight[0], model[2].weight[1] = -0.1, 0.1
        model[2].bias[0], model[2].bias[1] = 5, -5
    return model


def preprocess(picture):
    return torch.from_numpy(np.array(picture)).permute(2, 0, 1) / 255


def write(folder, count):
    """Half of them members, as files and as Parquet. One row group is the worst for a reader."""
    import pyarrow as pa
    import pyarrow.parquet as pq
    from PIL import Image
    from safetensors.torch import save_file
    from sklearn.datasets import load_sample_images

    photos, rng = load_sample_images().images, np.random.default_rng(0)
    for side in ("members", "non-members"):
        rows = []
        for number in range(count // 2):
            label, photo = number % 2, photos[rng.integers(2)]
            top, left = (rng.integers(each - SIDE) for each in photo.shape[:2])
            shade = rng.integers(24, size=3, dtype=np.uint8) + np.uint8(100 * label)
            content = io.BytesIO()
            pixels = photo[top : top + SIDE, left : left + SIDE] // 2 + shade
            Image.fromarray(pixels).save(content, "JPEG", quality=95)
            (path := folder / side / str(label) / f"{number}.jpg").parent.mkdir(
                parents=True, exist_ok=True
            )
            path.write_bytes(content.getvalue())
            rows.append({"image": {"bytes": content.getvalue(), "path": None}, "label": label})
        pq.write_table(pa.Table.from_pylist(rows), folder / f"{side}.parquet")
    save_file(network().state_dict(), folder / "model.safetensors")


def audit(folder, way):
    """The peak in bytes, and the seconds of processor time."""
    end = "" if way in ("folder", "preprocess") else ".parquet"
    command = [sys.executable, "-m", "cia_cli", "audit", "--only", "loss"]
    command += ["--weights", folder / "model.safetensors", "--model", f"{__file__}:network"]
    for side in ("members", "non-members"):
        command += [f"--{side}", folder / f"{side}{end}"]
    if way == "preprocess":
        command += ["--preprocess", f"{__file__}:preprocess"]
    if way == "timm":
        transform = f"input_size=[3,{SIDE},{SIDE}], mean=[0,0,0], std=[1,1,1], crop_pct=1"
        transform += ', interpolation="bilinear", crop_mode="center"'
        command += ["--set", f"data.transform={{{transform}}}"]
    with tempfile.TemporaryDirectory() as runs:
        environment = os.environ | {"CIA_RUNS": runs}
        process = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"The audit failed: {way} in {folder}")
    unit = 1 if sys.platform == "darwin" else 1024
    return usage.ru_maxrss * unit, usage.ru_utime + usage.ru_stime


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ways", nargs="*", metavar="WAY")
    parser.add_argument("--counts", type=int, nargs="+", default=[2000, 20_000])
    parser.add_argument("--keep", type=Path, help="keep the pictures here for another time")
    parser.add_argument("--only-write", action="store_true", help=argparse.SUPPRESS)
    asked = parser.parse_args()
    if asked.only_write:
        write(asked.keep, asked.counts[0])
        return
    with tempfile.TemporaryDirectory() as temporary:
        folders = {count: (asked.keep or Path(temporary)) / str(count) for count in asked.counts}
        for count, folder in folders.items():
            if not (folder / "model.safetensors").exists():
                # A child's peak starts at its parent's, so this process has to stay small.
                flags = ["--only-write", "--keep", folder, "--counts", str(count)]
                subprocess.run([sys.executable, __file__, *flags], check=True)
        for way in asked.ways or WAYS:
            peaks = []
            for count, folder in folders.items():
                peak, seconds = audit(folder, way)
                peaks.append(peak)
                found = f"{peak / 1e9:.2f} GB ({peak / peaks[0]:.2f} times), {seconds:.0f} s"
                print(f"{way}, {count:,} pictures: {found}", flush=True)


if __name__ == "__main__":
    main()
