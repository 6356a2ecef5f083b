"""Writes clinics.csv: made-up patients of four clinics, with categories, gaps and repeat visits.

python examples/table.py
cia audit --data clinics.csv --label outcome --client-column clinic --group-column patient
"""

import csv
import random
from pathlib import Path

PATIENTS = 2500
CLINICS = {"Ash": 0, "Birch": 4, "Cedar": -5, "Elm": 9}


def visits(patient, rng):
    clinic, smoker = rng.choice(list(CLINICS)), rng.choice(["never", "once", "still"])
    age = round(rng.gauss(55 + CLINICS[clinic], 14))
    for _ in range(rng.choice([1, 1, 2])):
        tests = {f"test_{n}": round(rng.gauss(5, 2), 2) for n in range(1, 13)}
        risk = (age - 55) / 14 + (smoker == "still") + (tests["test_1"] - 5) / 2 + rng.gauss(0, 1)
        yield {
            "patient": f"P{patient:05d}",
            "clinic": clinic,
            "age": age,
            "smoker": smoker,
            "weight": round(rng.gauss(78, 13), 1) if rng.random() < 0.9 else "",
            **tests,
            "outcome": "readmitted" if risk > 0.6 else "well",
        }


if __name__ == "__main__":
    rng = random.Random(0)
    rows = [row for patient in range(PATIENTS) for row in visits(patient, rng)]
    with Path("clinics.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    print(f"Wrote {len(rows):,} visits to clinics.csv")
