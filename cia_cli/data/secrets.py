"""The pattern of a secret, such as `My PIN is ####`, and its strings as records."""

import math
import re
import string
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from cia_cli.base.errors import InputError
from cia_cli.base.hub import Parts
from cia_cli.base.references import is_on_hub
from cia_cli.core.records import MASK, Records
from cia_cli.core.task import Task
from cia_cli.data.encoders.tokens import Tokens
from cia_cli.data.fitting import tokens_for
from cia_cli.data.table import Table
from cia_cli.schema.profile import Profile, TextFormat

_BLANKS = {"#": string.digits, "*": string.ascii_lowercase}
_FEWEST_STRINGS = 10_000
_EXAMPLE = "as in --secret 'My PIN is ######'"


@dataclass(frozen=True)
class Pattern:
    text: str
    """# is a digit and * a small letter. After a backslash, a character stands for itself."""

    def __post_init__(self) -> None:
        if self.size < _FEWEST_STRINGS:
            raise InputError(
                f"The pattern '{self.text}' allows {self.size:,} string(s), which chance finds.",
                f"Give 4 digits (#) or 3 letters (*) at least, {_EXAMPLE}.",
            )
        if not self.prompt or self.text != self.text.strip():
            raise InputError(
                f"The pattern '{self.text}' begins with a blank, or has a space at one end.",
                f"Begin with the words that an attacker would know, {_EXAMPLE}.",
            )

    @cached_property
    def places(self) -> tuple[str, ...]:
        """For each character of a secret, those that it can be."""
        each = re.findall(r"\\.|.", self.text, re.DOTALL)
        return tuple(_BLANKS.get(one, one[-1]) for one in each)

    @property
    def size(self) -> int:
        return math.prod(map(len, self.places))

    @property
    def prompt(self) -> str:
        """The words before the one with the first blank, which a token may share with it."""
        first = next(n for n, allowed in enumerate(self.places) if len(allowed) > 1)
        known = "".join(self.places[:first])
        return (known.rpartition(" ")[0] or known).rstrip()

    def fits(self, piece: str, at: int) -> bool:
        places = self.places[at : at + len(piece)]
        return 0 < len(piece) == len(places) and all(map(str.__contains__, places, piece))

    def draw(self, count: int, rng: np.random.Generator, taken: Container[str] = ()) -> list[str]:
        """That many different strings, none of which is `taken`."""
        if 3 * count > self.size:
            raise InputError(
                f"{count:,} strings are needed, and the pattern allows only {self.size:,}.",
                "Give it more blanks, or ask for fewer.",
            )
        found: dict[str, None] = {}
        while len(found) < count:
            text = "".join(allowed[rng.integers(len(allowed))] for allowed in self.places)
            found |= {} if text in taken else {text: None}
        return list(found)


@dataclass(frozen=True)
class Secrets:
    pattern: Pattern
    encoder: Tokens

    @classmethod
    def of(cls, profile: Profile, task: Task) -> "Secrets | None":
        options, model = profile.data, profile.model.name
        if options.secret is None:
            return None
        if not task.form.causal or options.preprocess or not is_on_hub(model):
            raise InputError(
                "--secret is for a causal language model that comes with its tokenizer.",
                "Use --task language-model and --model hf:ID, without --preprocess.",
            )
        plain = {"answer": None, "format": options.format and TextFormat(end=False)}
        parts = Parts(model, profile.model.saved)
        encoder = tokens_for(["text"], options.model_copy(update=plain), parts, task)
        assert isinstance(encoder, Tokens)
        return cls(Pattern(options.secret), encoder)

    @property
    def tokenizer(self) -> Any:
        return self.encoder.tokenizer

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
