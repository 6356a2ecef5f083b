"""The memory that a Llama with a LoRA on all its dense layers takes, and what 16 bits cost.

python -m benchmarks.large_models run [--memory-gb 6]    1.2B random parameters, really run
python -m benchmarks.large_models count                  larger ones, on fake tensors
python -m benchmarks.large_models rounding TEXTS.parquet
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow.parquet as pq
import torch
import transformers
from sklearn.metrics import roc_auc_score
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode, is_fake

from benchmarks.tables import peak_gigabytes, print_table
from cia_cli.base.batching import Peak
from cia_cli.base.hub import quieten_transformers
from cia_cli.base.runtime import Runtime
from cia_cli.base.settings import RuntimeOptions
from cia_cli.core.cache import Cache
from cia_cli.core.records import IGNORED, MASK, Records
from cia_cli.core.stream import held
from cia_cli.models import custom, loaded, precision
from cia_cli.models.architecture import TASK_TAG, initial_weights
from cia_cli.models.checkpointing import checkpoint
from cia_cli.schema.manifest import Architecture
from cia_cli.schema.profile import Lora, TrainingOptions
from cia_cli.signals.backward import Pass, trained_tensors
from cia_cli.signals.cached import Signals
from cia_cli.tasks.catalogue import task_of
from cia_cli.training.recipe import Job
from cia_cli.training.steps import batch_loss
from cia_cli.training.trainer import train_one

VOCABULARY, RECORDS = 128_256, 3
# Those of Llama 3.2 and 3.1: the width, the inner width, the layers and the heads.
SIZES = {
    "1.2B": (2048, 8192, 16, 32),
    "8B": (4096, 14336, 32, 32),
}
COUNTED = ("1.2B", 512), ("8B", 1024)
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def config_of(size: str) -> transformers.LlamaConfig:
    width, inner, layers, heads = SIZES[size]
    return transformers.LlamaConfig(
        architectures=["LlamaForCausalLM"],
        vocab_size=VOCABULARY,
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=8,
        max_position_embeddings=131_072,
        tie_word_embeddings=width < 4096,
        dtype="bfloat16",
    )


def adapted(model: str, tokens: int) -> Architecture:
    said = {"task": "language-model", "labels": "tokens", "classes": 1}
    lora = Lora(rank=16, targets=("all-linear",))
    return Architecture(name=f"hf:{model}", input_shape=(tokens,), lora=lora, **said)


def random_texts(count: int, tokens: int) -> Records:
    ids = torch.randint(VOCABULARY, (count, tokens), generator=torch.Generator().manual_seed(0))
    return Records(ids, ids, {MASK: torch.ones_like(ids)}, "input_ids")


def on_cpu(memory_gb: float | None = None) -> Runtime:
    return Runtime.create(RuntimeOptions(device="cpu", memory_gb=memory_gb))


def in_a_fresh_process(function: Callable, *arguments: object) -> object:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def save_random(folder: str) -> None:
    quieten_transformers()
    transformers.AutoModelForCausalLM.from_config(config_of("1.2B")).save_pretrained(folder)


def measure(folder: str, memory_gb: float | None, batch: int) -> list[list[object]]:
    architecture, runtime, rows = adapted(folder, 512), on_cpu(memory_gb), []
    records, signals = (
        random_texts(RECORDS, 512),
        Signals(architecture, runtime, Cache(Path(folder, "cache"))),
    )

    def timed(name: str, work: Callable, *arguments: object) -> object:
        began, result = time.process_time(), work(*arguments)
        rows.append([name, f"{time.process_time() - began:.0f}", f"{peak_gigabytes():.2f}"])
        print(*rows[-1], sep=", ", file=sys.stderr, flush=True)
        return result

    start = timed("Loading", initial_weights, architecture, 0, runtime)
    options = TrainingOptions(batch_size=batch, optimiser="adamw", learning_rate=1e-4)
    job = Job(start, records[:batch], options, epochs=1, seed=0)
    end = timed(f"A step of training on {batch}", train_one, architecture, job, runtime)
    losses = timed(f"Losses of {RECORDS} records", signals.losses, end, records)
    cosines = timed("Their gradients' products", signals.cosines, start, [held(end)], records)
    assert np.isfinite(losses).all()
    assert cosines[0, 0] > 0, "The first record trained, so its gradient points along the change."
    return rows


def run(options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        in_a_fresh_process(save_random, folder)
        rows = in_a_fresh_process(measure, folder, options.memory_gb, options.batch)
    print_table(["Work", "Processor seconds", "Peak so far, GB"], rows)


class FakePeak(Peak):
    """Fake tensors have no values. The passes compare some, to check what holds for any Llama."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.equal.default and is_fake(args[0]):
            return True
        return super().__torch_dispatch__(op, types, args, kwargs)


def faked(network: nn.Module, mode: FakeTensorMode) -> nn.Module:
    """With fake parameters. Its tokens and masks stay real, so their shapes are known."""
    with mode:
        fakes = {
            each: nn.Parameter(torch.empty(each.shape, dtype=each.dtype), each.requires_grad)
            for each in network.parameters()
        }
    for layer in network.modules():
        layer._parameters |= {n: fakes[t] for n, t in layer.named_parameters(recurse=False)}
        layer._buffers |= {n: torch.ones(t.shape) for n, t in layer.named_buffers(recurse=False)}
    return network


def fake_network(size: str, tokens: int) -> nn.Module:
    mode = FakeTensorMode(allow_non_fake_inputs=True)

    def load(kind, model, config, dtype, **_):
        with torch.device("meta"):
            network = getattr(transformers, kind).from_config(config, dtype=dtype)
        return faked(network.eval(), mode), {"missing_keys": (), "mismatched_keys": ()}

    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(loaded, "model_from_hub", load),
        patch.object(loaded.Loaded, "counts_from_0", new=True),
    ):
        config_of(size).save_pretrained(folder)
        network = faked(custom.create(architecture := adapted(folder, tokens)), mode)
    vars(network)[TASK_TAG] = architecture.task
    return network


def counted(size: str, tokens: int) -> list[object]:
    """The gigabytes of each kind of work on one record, with the weights."""
    network, record = fake_network(size, tokens).eval(), random_texts(1, tokens)
    tensors, weights = trained_tensors(network), sum(t.nbytes for t in network.parameters())

    def losses() -> None:
        with torch.no_grad():
            task_of(network).forward(network, record)

    def gradients() -> None:
        made = Pass(network, tensors, record)
        built = [part.built() for name in tensors for part in made.gradients(name)]
        assert len(made.by_rule) == len(built) == len(tensors)

    def training() -> None:
        # AdamW keeps two moments.
        moments = [torch.zeros_like(each) for each in 2 * [*tensors.values()]]
        torch.autograd.grad(batch_loss(network, record), list(tensors.values()))
        del moments

    def peak(work: Callable[[], None]) -> str:
        with FakePeak() as counter:
            work()
        return f"{(weights + counter.bytes) / 1e9:.1f}"

    plain = [peak(work) for work in (losses, gradients, training)]
    checkpoint(network)
    return [size, tokens, f"{weights / 1e9:.1f}", *plain, peak(gradients), peak(training)]


def count(options: argparse.Namespace) -> None:
    kinds = ["Gradients", "Training"]
    columns = [
        "Model",
        "Tokens",
        "Weights",
        "Losses",
        *kinds,
        *(f"{k}, checkpointed" for k in kinds),
    ]
    print_table(columns, [counted(*each) for each in COUNTED])


def rounding(options: argparse.Namespace) -> None:
    """Trains an adapter lightly, and takes each text's gain in loss in each arithmetic."""
    texts = pq.read_table(options.texts)["text"].to_pylist()[:128]
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMALL_MODEL)
    fed = tokenizer(texts, padding=True, truncation=True, max_length=24, return_tensors="pt")
    labels = fed.input_ids.masked_fill(fed[MASK] == 0, IGNORED)
    records = Records(fed.input_ids, labels, {MASK: fed[MASK]}, "input_ids")
    architecture, runtime = adapted(SMALL_MODEL, 24), on_cpu()
    start, member = initial_weights(architecture, 0, runtime), np.arange(128) < 64
    recipe = TrainingOptions(batch_size=16, optimiser="adamw", learning_rate=options.rate)
    end = train_one(architecture, Job(start, records[:64], recipe, epochs=1, seed=0), runtime)
    gains, rows = [], []
    in_16_bits = partial(torch.autocast, "cpu", torch.bfloat16)
    for named, changes in {
        "Held and multiplied in float32": {"_LARGE": 10**12},
        "Held in bfloat16, as a large model is": {"_LARGE": 0},
        "Multiplied in bfloat16 too": {"_LARGE": 0, "_Widened": in_16_bits},
    }.items():
        custom._prototype.cache_clear()
        with tempfile.TemporaryDirectory() as folder, patch.multiple(precision, **changes):
            signals = Signals(architecture, runtime, Cache(Path(folder)))
            gains.append(gain := signals.losses(start, records) - signals.losses(end, records))
            figures = gain[member].mean() - gain[~member].mean(), (gain - gains[0]).std()
        rows.append([named, *(f"{x:.4f}" for x in figures), f"{roc_auc_score(member, gain):.3f}"])
    print_table(["The base", "Members' extra gain", "Its rounding", "AUC of the gain"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["run", "count", "rounding"])
    parser.add_argument("texts", nargs="?", help="a Parquet file with a column `text`")
    parser.add_argument("--memory-gb", type=float)
    parser.add_argument("--batch", type=int, default=1, help="the records in the step of training")
    parser.add_argument("--rate", type=float, default=2e-5, help="the adapter's learning rate")
    given = parser.parse_args()
    {"run": run, "count": count, "rounding": rounding}[given.part](given)
