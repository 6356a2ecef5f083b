"""Users' names as they are shown."""

import re

# Also the separators of lines and the marks that reverse the text around them.
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def spelt_out(words: str) -> str:
    """With each control character as its escape, so that a name cannot forge or hide a line."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], words)
