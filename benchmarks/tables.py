"""What the benchmarks share: figures and tables as Markdown, and peak memory."""

import resource
import sys


def percent(figure: dict | None) -> str:
    return _interval(figure, 100, ".1f")


def decimal(figure: dict | None) -> str:
    return _interval(figure, 1, ".3f")


def print_table(columns: list[str], rows: list[list[object]]) -> None:
    for row in (columns, ["---"] * len(columns), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)


def peak_gigabytes(who: int = resource.RUSAGE_SELF) -> float:
    return resource.getrusage(who).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def _interval(figure: dict | None, scale: int, form: str) -> str:
    if figure is None:
        return "undefined"
    return "{} [{}, {}]".format(
        *(format(scale * figure[k], form) for k in ("value", "low", "high"))
    )
