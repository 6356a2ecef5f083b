"""Short fine-tunes on tweets of an encoder-decoder, a masked model and a tagger."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import transformers

from benchmarks.fine_tunes.training import fit, name_base, order, tweets

MEMBERS, NON_MEMBERS, WORDS, BATCH, EPOCHS = 200, 400, 10, 16, 3
MODELS = {
    "t5": ("google-t5/t5-small", "Seq2SeqLM", 3e-4),
    "masked": ("distilbert/distilbert-base-uncased", "MaskedLM", 5e-5),
    "tagger": ("dslim/bert-base-NER", "TokenClassification", 5e-5),
}


def record(model: str, words: list[str]) -> dict:
    """T5 learns a tweet's second half from its first. The tags follow a rule on capitals."""
    if model == "t5":
        first, second = words[: WORDS // 2], words[WORDS // 2 :]
        return {"input": f"continue: {' '.join(first)}", "target": " ".join(second)}
    if model == "masked":
        return {"text": " ".join(words)}
    tags = ["B-ORG" if w[0] == "@" else "B-MISC" if w[0].isupper() else "O" for w in words]
    return {"tokens": words, "ner_tags": tags}


def tokens(row: dict, tokenizer, config) -> dict:
    if "tokens" not in row:
        return tokenizer(row.get("input") or row["text"], text_target=row.get("target"))
    found = tokenizer(row["tokens"], is_split_into_words=True)
    tags = [config.label2id[tag] for tag in row["ner_tags"]]
    pairs = zip(found.word_ids(), [None, *found.word_ids()], strict=False)
    return {**found, "labels": [-100 if w in (None, last) else tags[w] for w, last in pairs]}


def train(setting: str, data: Path, work: Path, seed: int) -> None:
    starts = dict.fromkeys(tuple(row["text"].split()[:WORDS]) for row in tweets(data, seed))
    rows = [record(setting, list(words)) for words in starts if len(words) == WORDS]
    sides = rows[:MEMBERS], rows[MEMBERS : MEMBERS + NON_MEMBERS], rows[-MEMBERS:]
    for name, side in zip(("members", "non-members", "neither"), sides, strict=True):
        pq.write_table(pa.Table.from_pylist(side), work / f"{name}.parquet")
    name, head, rate = MODELS[setting]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = getattr(transformers, f"AutoModelFor{head}").from_pretrained(name)
    collate = {
        "t5": transformers.DataCollatorForSeq2Seq,
        "masked": transformers.DataCollatorForLanguageModeling,
        "tagger": transformers.DataCollatorForTokenClassification,
    }[setting](tokenizer)
    fed, steps = (
        [tokens(r, tokenizer, model.config) for r in sides[0]],
        order(MEMBERS, BATCH, EPOCHS),
    )
    fit(model, (model(**collate([fed[n] for n in step])).loss for step in steps), len(steps), rate)
    model.save_pretrained(work / "model")
    tokenizer.save_pretrained(work / "model")
    name_base(work, name)
