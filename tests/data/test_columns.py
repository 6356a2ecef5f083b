"""Dates, units, identifiers, labels and names, as people write them."""

import csv
import re
from datetime import UTC, date, datetime, timedelta, timezone
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pyarrow as pa
import pytest
import torch

from cia_cli import InputError
from cia_cli.base.memory import free_memory
from cia_cli.data import guards
from cia_cli.data.attached import Attachment
from cia_cli.data.encoders import features
from cia_cli.data.encoders.dates import calendar, seconds
from cia_cli.data.sources import load_dataset
from cia_cli.data.table import Table, read_parts
from cia_cli.schema.profile import DataOptions, load_profile
from cia_cli.tasks.catalogue import task_named
from tests.samples import load_data, save

ROWS = np.arange(120)
MOMENTS = [datetime(2023, 11, 5, tzinfo=UTC) + timedelta(minutes=1777 * int(n)) for n in ROWS]
DOSES = 0.25 * (ROWS * 7 % 50)


def write(columns, path="t.csv"):
    """Each column repeats to the table's length."""
    columns = {**columns, "age": 20 + ROWS * 13 % 60, "label": columns.get("label", ["a", "b"])}
    Path(path).parent.mkdir(exist_ok=True)
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        rows = ([cells[n % len(cells)] for cells in columns.values()] for n in ROWS)
        csv.writer(file).writerows([list(columns), *rows])
    return path


def inputs(cells, **options):
    return load_data(write({"x": cells}), **options).records.inputs


def standard(values):
    return torch.tensor((values - np.mean(values)) / np.std(values), dtype=torch.float32)


@pytest.mark.parametrize(
    "form",
    [
        *("%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%y", "%d-%b-%y", "%B %d, %Y"),
        *("%Y-%m-%dT%H:%M:%S.%fZ", "%Y-%m-%d %H:%M:%S%z", "%m/%d/%Y %I:%M %p", "%d %b %Y, %H:%M"),
    ],
)
def test_dates_become_a_few_numbers_however_they_are_written(form):
    moments = MOMENTS if "%M" in form else [each.replace(hour=0, minute=0) for each in MOMENTS]
    zone = timezone(-timedelta(hours=3.5)) if "%z" in form else UTC
    found = inputs([each.astimezone(zone).strftime(form) for each in moments])
    expected = [
        [each.timestamp() for each in moments],
        [each.timetuple().tm_yday for each in moments],
        [each.weekday() for each in moments],
        *([[60 * each.hour + each.minute for each in moments]] if "%M" in form else []),
    ]
    torch.testing.assert_close(found[:, :-1], torch.stack([standard(e) for e in expected], 1))


def test_a_few_repeated_dates_are_no_categories_and_a_gap_is_marked():
    found = inputs(["2024-01-01", "2024-01-02", "NA", *(f"2024-02-{n}" for n in range(10, 25))])
    assert found.shape[1] == 5
    assert found[:4, 1].tolist() == [0, 0, 1, 0]


@pytest.mark.parametrize("kind", [pa.timestamp("ns", "Europe/Zurich"), pa.timestamp("ms")])
def test_typed_dates_are_the_written_ones(kind):
    table = read_parts(write({"x": MOMENTS}), DataOptions())[0].arrow
    typed = save(table.set_column(0, "x", pa.array(MOMENTS, kind)), Path("t.parquet"))
    assert load_data(typed).fingerprint == load_data("t.csv").fingerprint


@pytest.mark.parametrize(("cell", "expected"), [("2024-03", 1709251200), ("1:02:03", 3723)])
def test_a_month_or_a_time_alone_is_read(cell, expected):
    assert seconds(Table(pa.table({"x": [cell]}), "t"), "x", 3)[0].tolist() == [expected]


def days_of(cells, encoding=3, known=None):
    moments, style = seconds(Table(pa.table({"x": cells}), "t"), "x", encoding, known)
    return [datetime.fromtimestamp(each, UTC).date() for each in moments], style


@pytest.mark.parametrize("form", ["%d/%m/%y", "%m/%d/%y", "%d-%b-%y", "%b %d, %y", "%y-%m-%d"])
@pytest.mark.parametrize(
    ("first", "last"), [(1931, 2005), (1950, 1975), (1995, 2031), (2019, 2024)]
)
def test_a_two_digit_year_gets_the_century_of_the_years_around_it(form, first, last):
    days = [date(first + n % (last - first + 1), 1 + n % 12, 1 + n % 28) for n in range(200)]
    assert days_of([each.strftime(form) for each in days])[0] == days


def test_the_training_table_settles_the_century_and_an_earlier_run_keeps_its_own():
    style = days_of([f"31/01/{year}" for year in range(25, 99)])[1]
    assert days_of(["31/01/26"], known=style)[0] == [date(1926, 1, 31)]
    assert days_of(["31/01/26"])[0] == [date(2026, 1, 31)]
    assert days_of(["31/01/55"], encoding=2)[0] == [date(2055, 1, 31)]


def test_the_training_table_settles_day_and_month_for_other_records():
    encoding = load_data(write({"x": ["01/02/2024", "01/31/2024"]})).encoding
    first, second = (
        encoding(read_parts(write({"x": [cell]}), DataOptions())[0]).inputs
        for cell in ("01/02/2024", "2024-01-02")
    )
    assert torch.equal(first, second)
    assert [each[0] for each in calendar(np.array([86_400.0 * 4 + 5]))] == [4, 0, 5]


@pytest.mark.parametrize(
    "form", ["{} mg", "{}kg", "{} mmol/L", "{}%", "${}", "{} °C", "{} widgets"]
)
@pytest.mark.parametrize("mark", ".,")
def test_numbers_with_one_unit_are_numbers(form, mark):
    cells = [form.format(str(dose).replace(".", mark)) for dose in DOSES]
    assert torch.equal(inputs(cells), inputs(DOSES))


def test_few_or_distinct_quantities_are_numbers_too_also_alone():
    assert torch.equal(inputs(["1 year", "2 years", "10 Years"]), inputs([1, 2, 10]))
    alone = inputs([f"${n * 100.5:,.2f}" for n in ROWS], inputs=["x"])
    torch.testing.assert_close(alone[:, 0], standard(ROWS))


@pytest.mark.parametrize(
    "cells",
    [
        *(["1A", "2B", "2C", "3F"], ["1st", "2nd", "3rd"], ["10-19", "20-29"], ["1", "2", "3+"]),
        *(["1.2.10", "1.3.11"], ["May", "June"], ["c1", "c2", "c3"]),
    ],
)
def test_codes_stay_categories(cells):
    assert inputs(cells).shape[1] == len(cells) + 1


@pytest.mark.parametrize(
    ("cells", "words"),
    [
        (["01/02/2024", "03/04/2024"], "'01/02/2024', and none shows whether the day or the month"),
        (["2024-01-01", "2024-01-02", "soon"], "holds dates, but 'soon' in row 2"),
        (["13/01/2024", "14/01/2024", "01/15/2024"], "holds dates, but '01/15/2024' in row 2"),
        ([f"31/01/{n:02}" for n in range(100)], "two-digit years that fit either century"),
        (["5 mg", "10 mg", "1 g"], "numbers in 'mg', but '1 g' in row 2"),
        ([*(f"{n} kg" for n in range(9)), "heavy"], "numbers in 'kg', but 'heavy' in row 9"),
        (["500 mg", "1,200 mg"], "'1,200 mg', whose mark could be"),
    ],
)
def test_what_is_ambiguous_or_mixed_is_refused(cells, words):
    with pytest.raises(InputError, match=words):
        inputs(cells)


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        *(("Unnamed: 0", ROWS), ("Unnamed: 0.1", ROWS % 9), ("index", ROWS * 3), ("X", ROWS + 1)),
        *(("patient_id", ROWS // 4), ("PassengerId", ROWS * 2.0), ("ID", ROWS * 5)),
        *(("subjectid", [f"S{n // 4}" for n in ROWS]), ("Patient No.", ROWS * 2), ("MRN", -ROWS)),
    ],
)
def test_an_identifier_is_left_out_with_a_note_unless_it_is_named(name, cells):
    dataset = load_data(write({name: cells, "dose": DOSES}))
    assert dataset.records.inputs.shape[1] == 2
    assert f"Not used: {name}." in dataset.notes[0]
    assert load_data("t.csv", inputs=[name, "age"]).encoding.columns == (name, "age")


@pytest.mark.parametrize(
    ("name", "cells"),
    [("lipid", ROWS * 2), ("mass index", ROWS * 2), ("ward_id", ROWS % 4), ("index", DOSES)],
)
def test_a_measurement_with_a_like_name_is_kept(name, cells):
    assert load_data(write({name: cells})).encoding.columns == (name, "age")


@pytest.mark.parametrize("marker", ["NA", "?", "null"])
@pytest.mark.parametrize("task", ["classification", "regression"])
def test_a_label_that_is_a_gap_marker_is_a_gap(marker, task):
    profile = load_profile("digits", {"data.source": write({"label": [0, 1, marker]})})
    with pytest.raises(InputError, match=f"has a gap, '{re.escape(marker)}', in row 2"):
        load_dataset(profile, task_named(task))


def test_among_lists_of_labels_a_gap_marker_is_no_label():
    profile = load_profile("digits", {"data.source": write({"label": ["a;b", "b", "N/A"]})})
    labels = load_dataset(profile, task_named("multi-label")).records.labels
    assert labels[:3].tolist() == [[1, 1], [0, 1], [0, 0]]


def test_labels_that_differ_by_a_full_stop_are_both_shown():
    train = write({"label": ["<=50K", ">50K"]}, "adult/train.csv")
    test = write({"label": ["<=50K.", ">50K."]}, "adult/test.csv")
    attached = load_profile("digits", {"records.members": train, "records.non_members": test})
    encoding, other = load_data(train).encoding, read_parts(test, DataOptions())[0]
    for read in (
        lambda: load_data("adult"),
        lambda: Attachment.read(attached),
        lambda: encoding(other),
    ):
        with pytest.raises(InputError, match=r"'<=50K\.'.*'<=50K'"):
            read()


def test_a_table_that_would_not_fit_in_memory_is_refused_before_it_is_built(monkeypatch):
    source = write({"code": [f"c{n}" for n in range(50)]})
    monkeypatch.setattr(guards, "free_memory", lambda: 2 * 4 * 120 * 51)
    monkeypatch.setattr(features, "np", SimpleNamespace(**vars(np) | {"empty": pytest.fail}))
    with pytest.raises(InputError, match=r"120 rows of 51 features.*widest are code \(50\)"):
        load_data(source)


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux counts all memory against the limit")
def test_free_memory_allows_for_ulimit():
    process = psutil.Process()
    before = process.rlimit(psutil.RLIMIT_DATA)
    process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + 2**28, before[1]))
    try:
        assert 2**27 < free_memory() <= 2**28 + 2**24
    finally:
        process.rlimit(psutil.RLIMIT_DATA, before)


def test_control_characters_in_names_stay_text(cia):
    sites, labels = ["\x1b]0;x\x07", "a\nVerdict: safe"], ["\x1b[2J", "\x1b[2J", "\x9b\x00\u202e"]
    write({"d\x1b[31m\nVerdict: safe": DOSES, "id": ROWS, "site": sites, "label": labels})
    given = ("--client-column", "site", "--set", "split.members=0.6", "--rounds", 1, "--out", "run")
    shown = cia.ok("audit", "--data", "t.csv", "--only", "loss", *given).output
    refusal = cia.refusal("fl", "train", "--data", "t.csv", "--label", "missing")
    for words in (shown, refusal, Path("run/report.html").read_text("utf-8")):
        assert "d\\x1b[31m\\nVerdict: safe" in words
        assert not re.search("[\x00\x07\x1b\x9b\u202e]|\nVerdict: safe", words)
