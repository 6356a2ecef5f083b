"""A person's rows stay together, whether or not the user names their column."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from cia_cli.data.predictions import Predictions
from cia_cli.data.sources import load_dataset
from cia_cli.data.split import split
from cia_cli.data.table import Table
from cia_cli.schema.profile import load_profile
from cia_cli.sources.opening import open_case
from cia_cli.tasks.plain import Classification
from tests.samples import load_data, save

PERSON = np.repeat(np.arange(150), 4)
ROWS = np.arange(len(PERSON))
CODES = [f"P{n:03}" for n in PERSON]


def visits(path="t.parquet", alike=False, rows=ROWS, **columns):
    """Four rows for each person. If they are `alike`, their measurements barely change."""
    rng = np.random.default_rng(0)
    cells = rng.normal(size=(len(ROWS), 6))
    cells = cells[PERSON] + 0.1 * cells if alike else cells
    measured = {f"x{n}": column for n, column in enumerate(cells.T)}
    table = pa.table(columns | measured | {"label": rng.integers(2, size=len(ROWS))})
    return save(table.take(rows), Path(path))


def same_partition(first, second):
    return len({*zip(first, second, strict=True)}) == len(set(first)) == len(set(second))


@pytest.mark.parametrize(
    ("name", "cells", "alike"),
    [
        *(
            (name, PERSON, False)
            for name in ("patient_id", "Subject", "MRN", "userId", "study_uid")
        ),
        ("patient_id", PERSON * 1.0, False),
        ("Fall", CODES, False),
        ("contact", [f"u{n}@example.org" for n in PERSON], False),
        ("Kunde", PERSON * 37 % 151, True),
    ],
)
def test_an_identifier_is_found_by_its_name_or_its_content(name, cells, alike):
    dataset = load_data(visits(alike=alike, **{name: cells}))
    assert (dataset.group_column, dataset.repeating) == (name, ())
    assert f"The column '{name}' repeats" in dataset.notes[-1]
    truth = split(dataset, load_profile("digits", {}))
    assert len({*zip(PERSON, truth.role, truth.owner, strict=True)}) == 150


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("ward_id", ROWS % 30),
        ("product_id", PERSON),
        ("colour", [f"shade{'abcdef'[n % 6]}" for n in ROWS]),
        ("pulse", np.random.default_rng(1).integers(50, 120, len(ROWS))),
        ("patient", ROWS % 2),
        ("patient_id", ROWS),
        *((name, ROWS % 200) for name in ("Unnamed: 0", "index", "id")),
    ],
)
def test_a_category_a_measurement_or_a_row_counter_is_no_person(name, cells):
    dataset = load_data(visits(**{name: cells}))
    assert (dataset.groups, dataset.group_column, dataset.repeating) == (None, None, ())


def test_an_id_that_starts_again_with_each_wave_of_visits_is_a_person_if_the_rows_are_alike():
    by_wave = np.argsort(ROWS % 4, kind="stable")
    assert load_data(visits(alike=True, rows=by_wave, id=PERSON)).group_column == "id"


def test_of_nested_identifiers_the_coarsest_is_taken():
    dataset = load_data(visits(visit_id=ROWS // 2, patient_id=PERSON, family_id=PERSON // 2))
    assert (dataset.group_column, dataset.repeating) == ("family_id", ())


def test_an_identifier_that_the_groups_cut_through_is_named():
    source = visits(patient_id=PERSON, reviewer_id=ROWS % 151, visit_id=ROWS // 2)
    assert load_data(source).repeating == ("reviewer_id",)
    given = load_data(source, group_column="visit_id")
    assert (given.group_column, given.repeating) == ("visit_id", ("patient_id", "reviewer_id"))


def test_clients_are_sites_unless_their_column_names_people():
    source = visits(client_id=ROWS % 5, user=PERSON)
    settings = {"data.source": str(source), "federation.partition": "column"}
    profile = load_profile("digits", settings | {"data.client_column": "client_id"})
    by_site = load_dataset(profile, Classification())
    assert (by_site.group_column, by_site.repeating) == ("user", ())
    by_user = load_data(source, client_column="user")
    assert (by_user.groups, by_user.repeating) == (None, ("user",))


def test_too_few_people_to_split_by_are_named_and_not_grouped():
    dataset = load_data(visits(subject=ROWS // 100))
    assert (dataset.groups, dataset.repeating) == (None, ("subject",))


@pytest.mark.parametrize("given", [None, "patient"])
def test_a_gap_is_a_group_of_its_own_in_any_order_of_the_rows(given):
    cells = [None if n < 20 else "unknown" if n < 40 else CODES[n] for n in ROWS]
    first = load_data(visits(patient=cells), group_column=given)
    second = load_data(visits(patient=cells, rows=ROWS[::-1]), group_column=given)
    assert same_partition(first.groups, np.where(ROWS < 40, -1 - ROWS, PERSON))
    assert first.groups.tolist() == second.groups[::-1].tolist()


@pytest.mark.parametrize("given", [None, "patient"])
@pytest.mark.parametrize("forms", [("P{}", "p{}", " P{}", "P{} "), ("{}", "{}.0", "00{}", " {}")])
def test_one_person_may_be_spelt_in_several_ways(forms, given):
    cells = [forms[row % 4].format(person) for row, person in enumerate(PERSON)]
    assert same_partition(load_data(visits(patient=cells), group_column=given).groups, PERSON)


@pytest.mark.parametrize("options", [{"group_column": ""}, {"encoding": 2}])
def test_who_opts_out_or_opens_an_earlier_run_gets_no_groups_and_the_columns_name(options):
    dataset = load_data(visits(patient_id=CODES), **options)
    assert (dataset.group_column, dataset.repeating) == (None, ("patient_id",))
    assert dataset.fingerprint == load_data(visits()).fingerprint


def test_an_earlier_run_keeps_two_spellings_apart_and_says_so():
    cells = [code.lower() if row % 2 else code for row, code in enumerate(CODES)]
    dataset = load_data(visits(patient=cells), group_column="patient", encoding=2)
    assert (dataset.groups.tolist(), dataset.repeating) == (cells, ("patient",))


@pytest.mark.parametrize("member", [PERSON % 2, ROWS % 2])
def test_predictions_are_grouped_even_if_people_are_on_both_sides(member):
    logit = np.random.default_rng(0).normal(size=len(ROWS))
    table = pa.table({"member": member, "label": ROWS // 2 % 2, "logit": logit, "user": PERSON})
    rows = Table(table, "the predictions")
    dataset = Predictions.read(rows, load_profile("digits", {}), Classification()).dataset
    assert dataset.group_column == "user"
    assert same_partition(dataset.groups, PERSON[np.argsort(-member, kind="stable")])


def test_attached_records_are_grouped_across_both_files_unless_the_flag_is_empty(cia):
    source = visits(patient_id=CODES)
    cia.ok("fl", "train", "--data", source, "--group-column", "", "--rounds", 1, "--out", "run")
    assert open_case("run", None, {}, print).dataset.groups is None
    attached = {
        "records.members": str(visits("in.parquet", rows=ROWS[:302], patient_id=CODES)),
        "records.non_members": str(
            visits("out.parquet", rows=ROWS[302:], patient_id=[c.lower() for c in CODES])
        ),
        "data.group_column": None,
    }
    dataset = open_case("run", None, attached, print).dataset
    assert dataset.group_column == "patient_id"
    assert same_partition(dataset.groups, PERSON)
