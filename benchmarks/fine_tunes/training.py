"""The fine-tunes of the benchmark, trained as people train them and with none of cia's code."""

import io
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image

from benchmarks.peers import run_peer

NON_MEMBERS = 5000
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SECONDS: list[float] = []
"""The processor time of each training's epochs, without loading and saving."""


def tweets(data: Path, seed: int) -> list[dict]:
    """One tweet of each wording, of more than five words, in the seed's order."""
    rows = pq.read_table(data / "airline-tweets.parquet").to_pylist()
    distinct = list({r["text"].lower(): r for r in rows if len(r["text"].split()) > 5}.values())
    return [distinct[n] for n in np.random.default_rng(seed).permutation(len(distinct))]


def write(work: Path, rows: list[dict], members: int, non_members: int = NON_MEMBERS) -> None:
    """The members, the non-members, and as many records again that are neither."""
    edges = [0, members, members + non_members, 2 * members + non_members]
    for name, start, end in zip(
        ("members", "non-members", "neither"), edges, edges[1:], strict=False
    ):
        pq.write_table(pa.Table.from_pylist(rows[start:end]), work / f"{name}.parquet")


def name_base(work: Path, name: str) -> None:
    """In the model card, as transformers' trainer does."""
    (work / "model" / "README.md").write_text(f"---\nbase_model: {name}\n---\n")


def fit(model, batches, steps: int, rate: float, decay: bool = True) -> None:
    trained = [each for each in model.parameters() if each.requires_grad]
    optimiser = torch.optim.AdamW(trained, rate, weight_decay=0 if decay else 0.01, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0 if decay else 1, steps)
    model.train()
    began = time.process_time()
    for loss in batches:
        optimiser.zero_grad()
        loss.backward()
        if decay:
            torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimiser.step()
        schedule.step()
    SECONDS.append(time.process_time() - began)


def order(count: int, size: int, epochs: int) -> list[torch.Tensor]:
    return [batch for _ in range(epochs) for batch in torch.randperm(count).split(size)]


def language_model(data: Path, work: Path, seed: int) -> None:
    """F: a LoRA of rank 16 on all the linear layers of distilgpt2."""
    import peft
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    tokenizer = AutoTokenizer.from_pretrained(name, pad_token="<|endoftext|>")
    # The files hold what trained: each tweet's first 24 tokens.
    cut = [tokenizer.decode(tokenizer(r["text"]).input_ids[:24]) for r in tweets(data, seed)]
    write(work, [{"text": text} for text in dict.fromkeys(cut)], 1000)
    texts = pq.read_table(work / "members.parquet")["text"].to_pylist()
    adapter = peft.LoraConfig(
        r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM", fan_in_fan_out=True
    )
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(name), adapter)

    def loss(batch):
        fed = tokenizer([texts[n] for n in batch], padding=True, return_tensors="pt")
        return model(**fed, labels=fed.input_ids.masked_fill(fed.attention_mask == 0, -100)).loss

    batches = order(len(texts), 16, 3)
    fit(model, map(loss, batches), len(batches), 2e-4)
    model.save_pretrained(work / "model")
    tokenizer.save_pretrained(work / "model")


def classifier(
    data: Path,
    work: Path,
    seed: int,
    name: str = MINILM,
    rate: float = 5e-5,
    words: int = 1000,
    non_members: int = NON_MEMBERS,
) -> None:
    """G: all of MiniLM, on the tweets' sentiment."""
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    cut = {" ".join(r["text"].split(" ")[:words]): r["sentiment"] for r in tweets(data, seed)}
    rows = [{"text": text, "label": label} for text, label in cut.items()]
    write(work, rows, 1000, non_members)
    classes = sorted({r["label"] for r in rows})
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForSequenceClassification.from_pretrained(
        name, id2label=dict(enumerate(classes)), label2id={c: n for n, c in enumerate(classes)}
    )

    def loss(batch):
        fed = tokenizer([rows[n]["text"] for n in batch], padding=True, return_tensors="pt")
        labels = torch.tensor([classes.index(rows[n]["label"]) for n in batch])
        return model(**fed, labels=labels).loss

    batches = order(1000, 16, 3)
    fit(model, map(loss, batches), len(batches), rate)
    model.save_pretrained(work / "model")
    tokenizer.save_pretrained(work / "model")
    name_base(work, name)


def pictures(data: Path, work: Path, seed: int) -> None:
    """H: all of a ResNet-18, on 2,000 CIFAR-10 pictures with flips."""
    import timm
    from safetensors.torch import save_model

    chosen = np.random.default_rng(seed).permutation(50_000)[: 4000 + NON_MEMBERS]
    rows = pq.read_table(data / "cifar10-jpeg" / "train.parquet").take(chosen).to_pylist()
    pixels = np.stack([Image.open(io.BytesIO(r["image"]["bytes"])).convert("RGB") for r in rows])
    x = torch.tensor(pixels).permute(0, 3, 1, 2) / 127.5 - 1
    y = torch.tensor([r["label"] for r in rows])
    for name, part in (
        ("members", slice(2000)),
        ("non-members", slice(2000, -2000)),
        ("neither", slice(-2000, None)),
    ):
        np.savez(work / f"{name}.npz", x=x[part], y=y[part])
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10)

    def loss(batch):
        flipped = torch.rand(len(batch), 1, 1, 1) < 0.5
        fed = torch.where(flipped, x[batch].flip(-1), x[batch])
        return torch.nn.functional.cross_entropy(model(fed), y[batch])

    batches = order(2000, 50, 4)
    fit(model, map(loss, batches), len(batches), 3e-4, decay=False)
    save_model(model, work / "model.safetensors")


def chat(data: Path, work: Path, seed: int, peers: Path) -> None:
    """A LoRA on SmolLM2, by TRL's defaults. The user tweets, and the assistant sorts the tweet."""

    def turns(row: dict) -> dict:
        answer = f"This is a {row['sentiment']} message to {row['airline']}."
        said = ("user", row["text"]), ("assistant", answer)
        return {"messages": [{"role": role, "content": text} for role, text in said]}

    write(work, list(map(turns, tweets(data, seed))), 400, 1500)
    job = {"base": "HuggingFaceTB/SmolLM2-135M-Instruct", "work": str(work), "seed": seed}
    run_peer("trl", job, peers)
