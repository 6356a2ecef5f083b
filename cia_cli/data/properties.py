"""Which records have a property, given as `column` or `column=value`."""

from collections import Counter
from collections.abc import Container

import numpy as np

from cia_cli.base.arrays import Flags
from cia_cli.base.errors import InputError
from cia_cli.data.table import Table

_YES, _NO = ("true", "1", "1.0", "yes", "y"), ("false", "0", "0.0", "-1", "no", "n")
_MOST_NAMED = 8


def property_column(wanted: str, columns: Container[str]) -> str:
    return wanted if wanted in columns else wanted.partition("=")[0].strip()


def property_flags(table: Table, wanted: str) -> Flags:
    column = property_column(wanted, table.names)
    value = "" if column == wanted else wanted.partition("=")[2].strip()
    cells = table.texts(column, "--property")
    counts = Counter(cells)
    if len(counts) == 1:
        raise InputError(
            f"The property '{column}' is constant: every record has '{cells[0]}'.",
            "Choose a column in which some records differ from others.",
        )
    if value:
        alike = [each for each in counts if each.casefold() in (value.casefold(), f"{value}.0")]
        chosen = [value] if value in counts else alike
    else:
        two_sided = all(each.casefold() in (*_YES, *_NO) for each in counts)
        chosen = [each for each in counts if two_sided and each.casefold() in _YES]
    if not chosen:
        commonest = ", ".join(each for each, _ in counts.most_common(_MOST_NAMED))
        raise InputError(
            f"No record has '{value}' in the column '{column}'."
            if value
            else f"The column '{column}' is not one of true and false.",
            f"Give --property {column}=VALUE. Its commonest values are: {commonest}.",
        )
    return np.isin(np.array(cells), chosen)
