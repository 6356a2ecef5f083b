"""Records with dates, an identifier, a unit, and a gap marker among the labels."""


def rows():
    return [
        {
            "patient_id": 5000 + 7 * n,
            "admitted": f"2024-03-{1 + n % 4:02d}",
            "dose": f"{5 * (1 + n % 3)} mg",
            "age": 20 + n * 11 % 61,
            "label": ("ill", "well", "?")[n * n % 7 % 3],
        }
        for n in range(240)
    ]


def model():
    from torch import nn

    return nn.Linear(9, 3)
