"""The records of the stored recording. They must never change."""

import math


def _rows(numbers):
    rows = [{f"x{k}": round(math.sin(n * n * k), 3) for k in range(1, 5)} for n in numbers]
    return [
        row | {"site": ("north", "south")[n % 2], "label": int(row["x1"] > 0)}
        for n, row in zip(numbers, rows, strict=True)
    ]


def members():
    return _rows(range(200))


def non_members():
    return _rows(range(200, 500))
