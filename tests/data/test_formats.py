"""One table gives the same records in every format."""

import bz2
import gzip
import json
import lzma
import zipfile
from datetime import date
from pathlib import Path

import pyarrow as pa
import pytest

from cia_cli import InputError
from cia_cli.data import guards
from cia_cli.data.table import read_parts
from cia_cli.schema.profile import DataOptions
from tests.samples import load_data, save

HEADER = ["dose", "seen", "ward", "label"]
ROWS = [
    [0.5, date(2024, 1, 31), "Zürich", 1],
    [None, date(2023, 7, 4), "Basel", 0],
    [1.125, None, "Basel", 1],
]
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
CSV = "".join(
    ",".join("" if cell is None else str(cell) for cell in row) + "\n" for row in (HEADER, *ROWS)
).encode()
LINES = "".join(json.dumps(record, default=str) + "\n" for record in RECORDS).encode()


def archive(path, files):
    with zipfile.ZipFile(path, "w") as file:
        for name, content in files.items():
            file.writestr(name, content)
    return path


def workbook(path, **sheets):
    """The least that Excel's format needs. A date is a number of days under style 1."""

    def cell(value):
        if isinstance(value, date):
            return f'<c s="1"><v>{(value - date(1899, 12, 30)).days}</v></c>'
        if isinstance(value, str):
            return f'<c t="inlineStr"><is><t>{value}</t></is></c>'
        return "<c/>" if value is None else f"<c><v>{value}</v></c>"

    kind = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
    link = "<Relationships>{}</Relationships>".format
    to = f'<Relationship Id="{{}}" Type="{kind}/{{}}" Target="{{}}"/>'.format
    names = "".join(f'<sheet name="{name}" r:id="{name}"/>' for name in sheets)
    files = {
        "_rels/.rels": link(to("book", "officeDocument", "xl/workbook.xml")),
        "xl/workbook.xml": f'<workbook xmlns:r="{kind}"><sheets>{names}</sheets></workbook>',
        "xl/_rels/workbook.xml.rels": link(
            "".join(to(name, "worksheet", f"worksheets/{name}.xml") for name in sheets)
        ),
        "xl/styles.xml": '<styleSheet><cellXfs><xf/><xf numFmtId="14"/></cellXfs></styleSheet>',
    }
    for name, rows in sheets.items():
        cells = "".join(f"<row>{''.join(map(cell, row))}</row>" for row in rows)
        files[f"xl/worksheets/{name}.xml"] = (
            f"<worksheet><sheetData>{cells}</sheetData></worksheet>"
        )
    return archive(path, files)


def written(name, content):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(content)
    return name


@pytest.mark.parametrize(
    "make",
    [
        lambda: written("t.data", CSV),
        lambda: written("t", CSV),
        lambda: written("t.csv.gz", gzip.compress(CSV)),
        lambda: written("t.CSV.BZ2", bz2.compress(CSV)),
        lambda: written("t.tsv.xz", lzma.compress(CSV.replace(b",", b"\t"))),
        lambda: written("t.csv.zst", pa.compress(CSV, "zstd", asbytes=True)),
        lambda: archive("t.zip", {"t.csv": CSV, "__MACOSX/._t.csv": b""}),
        lambda: written("t.jsonl", LINES),
        lambda: written("t.json", b"\xef\xbb\xbf" + LINES.replace(b"\n", b"\r\n\r\n")),
        lambda: Path(written("folder/train.jsonl.gz", gzip.compress(LINES))).parent,
        lambda: save(pa.Table.from_pylist(RECORDS), Path("t.data")),
        lambda: workbook("t.xlsx", Data=[HEADER, *ROWS]),
        lambda: workbook("t.xlsx", Notes=[["By Ann"]], Blank=[], Data=[[], HEADER, [], *ROWS]),
        lambda: workbook("t.xlsx", A=[["Study"], HEADER, *ROWS]),
        lambda: workbook("t.xlsx", A=[["Ann"]], B=[[None, "Study"], ["Year", 2024], HEADER, *ROWS]),
    ],
)
def test_a_format_gives_the_records_of_plain_csv(make):
    assert load_data(make()).fingerprint == load_data(written("plain.csv", CSV)).fingerprint


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: written("t.csv.gz", gzip.compress(CSV)[:-12]), "cannot be unpacked as .gz"),
        (lambda: written("t.csv.xz", CSV), "cannot be unpacked as .xz"),
        (lambda: archive("t.zip", {"a.csv": CSV, "b.csv": CSV}), "2 files.*a.csv, b.csv"),
        (lambda: written("t.json", b'[{"label": 1}]'), "a JSON list"),
        (lambda: written("t.jsonl", LINES + b'{"dose": "high"}'), "dose.*number to string.*row 3"),
        (lambda: written("t.jsonl", LINES[:-9]), "not a table in JSON Lines"),
        (lambda: written("t.xlsx", CSV), "not a whole workbook"),
        (lambda: workbook("t.xlsx", A=[HEADER, *ROWS], B=[HEADER]), "several sheets.*A, B"),
        (lambda: written("t.data", b"5.1,3.5,setosa\n4.9,3.0,setosa\n"), "add a header"),
        (lambda: written("t.data", b"0,0,well\n4,3,ill\n"), "add a header"),
        (lambda: written("t.sav", b"$FL2\xff\xfe"), "not UTF-8.*another format"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_cause(make, words):
    with pytest.raises(InputError, match=words):
        load_data(make())


def test_json_lines_keep_nested_values():
    chat = [{"role": "user", "content": "Was I ill?"}, {"role": "assistant", "content": "NA"}]
    written("chat.jsonl", f"{json.dumps({'messages': chat})}\n".encode() * 2)
    assert read_parts("chat.jsonl", DataOptions())[0].column("messages").to_pylist() == [chat] * 2


def test_a_file_of_texts_may_have_one_column():
    [table] = read_parts(written("t.csv", b'text\nso far\n"well, then"\n'), DataOptions())
    assert table.arrow.to_pydict() == {"text": ["so far", "well, then"]}


def test_a_small_file_that_unpacks_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(guards, "MAX_TEXT_BYTES", 10_000)
    with pytest.raises(InputError, match=r"The start of .* the limit is"):
        load_data(written("t.csv.gz", gzip.compress(CSV * 1000)))
