"""Tiny models in transformers' own layout, made on the spot."""

import random

import pyarrow as pa
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from cia_cli.base.hub import quieten_transformers

WORDS = [f"w{n}" for n in range(200)]
SPECIAL = ["<unk>", "<end>", "<user>", "<assistant>", "<system>"]
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {{ m.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)


def texts(count, seed=0, words=WORDS):
    rng = random.Random(seed)
    rows = [" ".join(rng.choices(words, k=rng.randint(6, 12))) for _ in range(count)]
    return pa.table({"text": rows, "label": [rng.randrange(2) for _ in rows]})


def tokenizer(**options):
    vocabulary = {word: place for place, word in enumerate([*SPECIAL, *WORDS])}
    inner = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, unk_token="<unk>", eos_token="<end>", **options
    )


def _saved(folder, kind, config, processor):
    quieten_transformers()
    with torch.random.fork_rng():
        torch.manual_seed(0)
        kind(config).save_pretrained(folder)
    processor.save_pretrained(folder)
    return f"hf:{folder}"


def gpt(folder, **options):
    sizes = {"vocab_size": 205, "n_positions": 32, "n_embd": 96, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(**sizes, initializer_range=0.1, bos_token_id=1, eos_token_id=1)
    return _saved(
        folder, transformers.GPT2LMHeadModel, config, tokenizer(model_max_length=32, **options)
    )


SMALL = {
    "hidden_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 64,
}


def bert(folder, kind="BertModel"):
    config = transformers.BertConfig(**SMALL, vocab_size=205, initializer_range=0.1)
    return _saved(
        folder,
        getattr(transformers, kind),
        config,
        tokenizer(pad_token="<unk>", model_max_length=16),
    )


def vit(folder):
    config = transformers.ViTConfig(**SMALL, image_size=16, patch_size=8, num_labels=7)
    processor = transformers.ViTImageProcessor(
        size={"height": 16, "width": 16}, image_mean=[0.3] * 3
    )
    return _saved(folder, transformers.ViTForImageClassification, config, processor)


def epochs_of(model, losses, rate, count, epochs):
    """Trains, and yields after each epoch. Weight decay moves every row of an embedding."""
    torch.manual_seed(0)
    optimiser = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], rate)
    for _ in range(epochs):
        for rows in torch.randperm(count).split(20):
            optimiser.zero_grad()
            losses(rows).backward()
            optimiser.step()
        yield


def fine_tune(model, table, rate, epochs=2):
    """As a classifier if the table has labels, and else as a language model."""
    words, records = tokenizer(pad_token="<unk>"), table.to_pylist()

    def losses(rows):
        fed = words([records[n]["text"] for n in rows], padding=True, return_tensors="pt")
        if "label" in table.column_names:
            return model(**fed, labels=torch.tensor([records[n]["label"] for n in rows])).loss
        return model(**fed, labels=fed.input_ids.masked_fill(fed.attention_mask == 0, -100)).loss

    list(epochs_of(model.eval(), losses, rate, len(records), epochs))
    return model
