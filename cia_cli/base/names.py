"""Users' names, as they are given and as they are shown."""

import re
from collections.abc import Iterable

# Also the separators of lines and the marks that reverse the text around them.
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def spelt_out(words: str) -> str:
    """With each control character as its escape, so that a name cannot forge or hide a line."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], words)


def comma_separated(given: str | Iterable[str]) -> frozenset[str]:
    """The names in a flag that may be repeated, and may list several with commas."""
    words = [given] if isinstance(given, str) else given
    return frozenset(name.strip() for word in words for name in word.split(","))
