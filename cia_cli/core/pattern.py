"""The pattern of a secret, such as `My PIN is ####`."""

import math
import re
import string
from collections.abc import Container
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cia_cli.base.errors import InputError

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
