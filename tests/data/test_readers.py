import csv
import io
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch

from cia_cli import InputError
from cia_cli.data import guards
from cia_cli.data.sources import load_dataset
from cia_cli.data.split import split
from cia_cli.schema.profile import load_profile
from cia_cli.tasks.plain import Classification
from tests.samples import load_data, noisy_table, png, save

HEADER = ["dose", "age", "smoker", "site", "label"]
ROWS = [
    [0.5, 31, "never", "Zürich", "well"],
    [12.25, "", "still", "St. Gallen, Ost", "ill"],
    [-3.0, 47, "", "Zürich", "ill"],
    [1.125, 58, "never", "007", "well"],
]


def saved(separator=",", mark=".", ending="\n", before="", blank=None, **options):
    content = io.StringIO()
    writer = csv.writer(content, delimiter=separator, lineterminator=ending, **options)
    for row in (HEADER, *ROWS):
        writer.writerow([str(c).replace(".", mark) if isinstance(c, float) else c for c in row])
        content.write("" if blank is None else blank + ending)
    return (before + content.getvalue()).encode()


def read(content, **options):
    Path("table.csv").write_bytes(content)
    return load_data("table.csv", **options)


def test_categories_gaps_and_string_labels():
    dataset = read(saved(), client_column="site")
    assert (dataset.classes, dataset.records.labels.tolist()) == (("ill", "well"), [1, 0, 0, 1])
    assert dataset.sites == ("Zürich", "St. Gallen, Ost", "Zürich", "007")
    dose, age, age_is_missing, never, still = dataset.records.inputs.T.numpy()
    doses = np.array([row[0] for row in ROWS])
    np.testing.assert_allclose(dose, (doses - doses.mean()) / doses.std(), rtol=1e-6)
    assert (age[1], age_is_missing.tolist()) == (0, [0, 1, 0, 0])
    assert (never.tolist(), still.tolist()) == ([1, 0, 0, 1], [0, 1, 0, 0])


@pytest.mark.parametrize(
    "content",
    [
        saved(";"),
        saved("\t"),
        saved("|"),
        saved(";", ","),
        saved(",", ","),
        saved(ending="\r\n"),
        saved(before="\ufeff"),
        saved(before="\n\n", blank=""),
        saved(before=",,,,\n", blank=",,,,"),
        saved(blank="  "),
        saved(quoting=csv.QUOTE_ALL),
        saved(";", ",", "\r\n", "\ufeff", ";;;;"),
        saved().rstrip(),
        saved(";", before="sep=;\r\n  \n"),
        saved(before="Patients\n"),
        saved(before="Patients,,,,\n,,,,\n"),
        saved(before="Patients, by site\nExported on,2024-01-31\n\n"),
        saved(";", ",", "\r\n", '\ufeff"Doses, in mg"\r\nPrinted on;31.01.2024;;;\r\n'),
        saved("\t", before="# Zürich, Basel; 2024\n"),
        saved().replace(b"dose", b'"dose\n(mg)"'),
        saved().replace(b"\n", b",\n"),
        saved().replace(b",,still", b",NA,still"),
    ],
)
def test_csv_as_people_save_it_gives_the_clean_files_records(content):
    clean = read(saved(), client_column="site")
    assert read(content, client_column="site").fingerprint == clean.fingerprint


MANY = "".join(f"{n}.5,{n % 2}\n" for n in range(9))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"x;label\n1,234;a\n5,678;b\n", "'1,234' in the column 'x' could be a decimal mark or"),
        (b"x;label\n1.234;a\n56;b\n", "decimal mark or a thousands separator"),
        (b"x;y;label\n1,5;2.5;a\n2;3;b\n", "mixes decimal marks"),
        (b"a,b;label\n1,2;x\n3,4;y\n", "commas or by semicolons"),
        (b"x,label\n1,5,a\n2,5,b\n", "do not match its header.*Row #2"),
        (b"Our patients\nand their doses\n", "first line .* is not a header"),
        (b"x,,label\n1,2,a\n", "Column 2 .* has no name"),
        (saved().decode().encode("cp1252"), r"not UTF-8 text \(line 2\)"),
        (saved().decode().encode("utf-16"), "not UTF-8"),
        (f"x,label\n{MANY}7 mg,1\n".encode(), "numbers, but '7 mg' in row 9"),
        (b'x,label\n1,a\n2,"b\n3,a\n4,b\n', "quote in line 3"),
        (b"x\tlabel\n987\ta\n1.234\tb\n", "thousands separator"),
        (b"x,label\n", "no rows"),
        (b"\n", "is empty"),
    ],
)
def test_ambiguous_or_broken_csv_is_refused_with_its_cause(content, words):
    with pytest.raises(InputError, match=words):
        read(content)


def test_sites_keep_their_spelling_and_na_is_a_label_if_it_is_listed():
    content = b"x,site,label\n1,1.1,NA\n2,1.10,EU\n"
    dataset = read(content, client_column="site", classes=["EU", "NA"])
    assert (dataset.sites, dataset.classes) == (("1.1", "1.10"), ("EU", "NA"))


def test_class_that_is_spelt_in_two_ways_gets_a_warning(cia):
    rows = "".join(f"{n},{('ill', 'well', 'Well.')[n % 3]}\n" for n in range(90))
    Path("t.csv").write_text(f"x,label\n{rows}")
    warnings = cia.json("fl", "train", "--data", "t.csv", "--rounds", 1)["warnings"]
    assert "'Well.' and 'well' count as two classes" in str(warnings)


def test_column_of_names_does_not_take_over_a_table():
    rows = "".join(f'"Smith, Mr. John {n}",{n},{n % 7},{n % 2}\n' for n in range(60))
    assert read(f"name,age,fare,label\n{rows}".encode()).encoding.columns == ("age", "fare")


def test_every_format_gives_the_same_records():
    table = noisy_table(60)
    inputs, labels = (
        np.stack([c.to_numpy() for c in table.columns[:-1]], 1),
        table["label"].to_numpy(),
    )
    np.savez("table.npz", X=inputs, y=labels)
    lines = [",".join(map(str, row.values())) for row in table.to_pylist()]
    with_index = ["," + ",".join(table.column_names), *(f"{n},{x}" for n, x in enumerate(lines))]
    expected = load_data(save(table, Path("table.parquet"))).records
    for records in (load_data("table.npz").records, read("\n".join(with_index).encode()).records):
        torch.testing.assert_close(records.inputs, expected.inputs)
        assert torch.equal(records.labels, expected.labels)


def test_pictures_from_folders_arrays_and_code_are_the_same():
    pictures = np.random.default_rng(0).integers(256, size=(4, 6, 5, 3), dtype=np.uint8)
    for number, picture in enumerate(pictures):
        file = Path(f"folder/site-{number // 2}/{'ab'[number % 2]}/{number}.PNG")
        file.parent.mkdir(parents=True)
        file.write_bytes(png(picture))
        file.with_name("._junk.png").write_bytes(b"")
    np.savez("all.npz", x_train=pictures[:2], y_train=[0, 1], x_test=pictures[2:], y_test=[0, 1])
    Path("code.py").write_text(
        "from torchvision.datasets import ImageFolder\n"
        "is_picture = lambda path: 'junk' not in path\n"
        "both = [ImageFolder(f'folder/site-{n}', is_valid_file=is_picture) for n in (0, 1)]\n"
        "def data(): return both[0] + both[1]"
    )
    folder = load_data("folder", client_column="client")
    assert folder.sites == ("site-0", "site-0", "site-1", "site-1")
    assert load_data("all.npz").train_size == 2
    for dataset in (folder, load_data("all.npz"), load_data("code.py:data")):
        np.testing.assert_array_equal(dataset.records.stored.permute(0, 2, 3, 1), pictures)
        assert dataset.records.labels.tolist() == [0, 1, 0, 1]
    assert load_data("folder", size=8).records.stored.shape == (4, 3, 8, 8)


def test_npz_is_never_unpickled():
    np.savez("objects.npz", x=np.array([{}, {}]), y=[0, 1])
    with pytest.raises(InputError, match="plain arrays"):
        load_data("objects.npz")


def test_identifiers_are_left_out_and_that_is_said():
    dataset = load_data(
        save(noisy_table(60).append_column("id", [[f"P{n}" for n in range(60)]]), Path("t"))
    )
    assert dataset.records.inputs.shape == (60, 24)
    assert "Not used: id" in dataset.notes[0]


def test_text_becomes_the_numbers_of_its_commonest_words():
    texts = ["The cat sat, the end", "THE dog sat down", "the cat sat; the END!", "a b c"]
    source = save(pa.table({"text": texts, "label": [0, 1, 1, 0]}), Path("t"))
    dataset = load_data(source, vocabulary=3, drop_repeats=True, remove_words=["End"])
    assert dataset.words[2:] == ("the", "sat", "cat")
    assert dataset.records.stored.tolist() == [
        [2, 4, 3, 2],
        [2, 1, 3, 1],
        [2, 4, 3, 2],
        [1, 1, 1, 0],
    ]
    assert dataset.left_out.tolist() == [False, False, True, False]


def test_a_groups_records_share_their_role_and_client():
    people = np.random.default_rng(0).integers(150, size=400)
    source = save(noisy_table().append_column("person", [people]), Path("t"))
    truth = split(load_data(source, group_column="person"), load_profile("digits", {}))
    for person in np.unique(people):
        assert (
            len({*zip(truth.role[people == person], truth.owner[people == person], strict=True)})
            == 1
        )
    assert len(truth.rows("evaluate", member=True)) == pytest.approx(46, abs=6)


@pytest.mark.parametrize("source", ["t.parquet", "t.npz", "t.csv"])
def test_too_many_rows_are_refused(monkeypatch, source):
    save(noisy_table(4), Path("t.parquet"))
    np.savez("t.npz", x=np.eye(4), y=[0, 1, 0, 1])
    Path("t.csv").write_bytes(saved())
    monkeypatch.setattr(guards, "MAX_ROWS", 3)
    with pytest.raises(InputError, match="has 4 records, and the limit is 3"):
        load_data(source)


def test_huge_csv_is_refused_unread():
    with Path("huge.csv").open("wb") as file:
        file.truncate(3 * 10**9)
    with pytest.raises(InputError, match="limit is 2 GB"):
        load_data("huge.csv")


def test_whole_numbers_in_arrays_stay_whole_for_a_model_of_your_own():
    np.savez("t.npz", x=np.arange(12).reshape(4, 3), y=[0, 1, 0, 1])
    profile = load_profile("digits", {"data.source": "t.npz", "model.name": "torch.nn:Identity"})
    assert load_dataset(profile, Classification()).records.stored[1].tolist() == [3, 4, 5]
