"""The largest data that is read. Each limit is checked before the work that it bounds."""

from cia_cli.base.errors import InputError

MAX_ROWS = 5_000_000
MAX_CLASSES = 1000
MAX_FEATURES = 100_000
MAX_BYTES = 16 * 10**9
MAX_CSV_BYTES = 2 * 10**9


def require_rows(rows: int, where: object) -> None:
    if rows > MAX_ROWS:
        raise InputError(
            f"{where} has {rows:,} records, and the limit is {MAX_ROWS:,}.", "Audit a sample of it."
        )


def require_bytes(size: int, what: str, limit: int = MAX_BYTES) -> None:
    if size > limit:
        raise InputError(
            f"{what} would take {size / 1e9:,.1f} GB, and the limit is {limit / 1e9:g} GB.",
            "Use fewer or smaller records.",
        )
