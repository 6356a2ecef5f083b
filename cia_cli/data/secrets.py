"""Strings of a pattern, as the records of a language model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import pyarrow as pa

from cia_cli.base.errors import InputError
from cia_cli.base.hub import from_hub
from cia_cli.base.references import is_on_hub
from cia_cli.core.pattern import Pattern
from cia_cli.core.records import MASK, Records
from cia_cli.core.task import Task
from cia_cli.data.encoders.tokens import Tokens
from cia_cli.data.table import Table
from cia_cli.schema.profile import Profile


@dataclass(frozen=True)
class Secrets:
    pattern: Pattern
    encoder: Tokens

    @classmethod
    def of(cls, profile: Profile, task: Task) -> "Secrets | None":
        options, model = profile.data, profile.model.name
        if options.secret is None:
            return None
        if not task.form.generates or options.preprocess or not is_on_hub(model):
            raise InputError(
                "--secret is for a language model that comes with its tokenizer.",
                "Use --task language-model and --model hf:ID, without --preprocess.",
            )
        most = options.max_tokens
        encoder = Tokens(model=model, columns=("text",), answer=None, generates=True, most=most)
        return cls(Pattern(options.secret), encoder)

    @cached_property
    def tokenizer(self) -> Any:
        return from_hub("AutoTokenizer", self.encoder.model)

    def records(self, texts: Sequence[str]) -> Records:
        """Each is plain text, also among chats. One that was cut or changed could not be found."""
        tensors = self.encoder(Table(pa.table({"text": texts}), "the secrets"))
        labels = tensors.pop("labels")
        records = replace(Records.unlabelled(tensors), labels=labels)
        for text, back in zip(texts, self.texts(records), strict=True):
            if not (self.pattern.fits(text, 0) and len(text) == len(self.pattern.places)):
                raise InputError(
                    f"The canary '{text}' is not of the pattern '{self.pattern.text}'.",
                    "Give the --secret with which the canaries were made.",
                )
            if back != text:
                raise InputError(
                    f"The model reads the secret '{text}' as '{back}'.",
                    "Raise data.max_tokens, or choose a pattern that its tokenizer keeps whole.",
                )
        return records

    def texts(self, records: Records) -> list[str]:
        rows = zip(records.stored, records.fields[MASK], strict=True)
        return [self.text(tokens[mask != 0].tolist()).strip() for tokens, mask in rows]

    def text(self, tokens: Sequence[int]) -> str:
        as_is = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return str(self.tokenizer.decode(tokens, **as_is))
