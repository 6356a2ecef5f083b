import json
import os
import re
import shlex
import shutil
from pathlib import Path

import pyarrow as pa
import pytest
from playwright.sync_api import sync_playwright

from cia_cli import audit
from tests.samples import QUICK, noisy_table, save

SEED = 918_273_645
CLIENTS = [
    "<script>document.title='ran'</script>",
    '"><img src=x onerror=alert(1)>',
    "{{ 7*7 }} &amp; Zoë",
]
CLASSES = ["</table><h1>cat</h1>", r"$\frac{a$", "<!--", "<b>dog"]
FOLDER = "<i>run & co"


@pytest.fixture(scope="module")
def audited(tmp_path_factory):
    folder, table = tmp_path_factory.mktemp("markup"), noisy_table(900)
    labels = pa.array([CLASSES[label] for label in table["label"].to_pylist()])
    table = table.drop_columns("label").append_column("label", labels)
    source = save(table.append_column("site", pa.array(CLIENTS * 300)), folder / "<u>data.parquet")
    settings = {key: value for key, value in QUICK.items() if key != "federation.clients"} | {
        "seed": SEED,
        "data.source": str(source),
        "data.client_column": "site",
        "federation.partition": "column",
    }
    return audit(settings=settings, out=folder / FOLDER, only=["loss", "trajectory"])


@pytest.fixture
def browser():
    chromium = shutil.which("chromium")
    if chromium is None and not os.environ.get("CI"):
        pytest.skip("chromium is not installed")
    assert chromium, "CI must have chromium"
    with sync_playwright() as playwright:
        offline = ["--host-resolver-rules=MAP * ~NOTFOUND", "--disable-quic"]
        yield playwright.chromium.launch(executable_path=chromium, args=offline)


def test_in_a_browser_names_stay_text_and_nothing_else_is_loaded(audited, browser):
    # Without the page's own policy, which would hide a failure to escape.
    page, requests = browser.new_page(bypass_csp=True, viewport={"width": 800, "height": 600}), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(Path(audited.report).as_uri())
    page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")

    words = page.inner_text("body")
    assert words.startswith("Verdict: leak found")
    assert all(name in words for name in (*CLIENTS, *CLASSES, FOLDER, "<u>data.parquet"))
    assert page.title() == f"Privacy audit of {FOLDER}"
    assert (page.locator("script, u, [onerror]").count(), page.locator("h1").count()) == (0, 1)
    assert [url for url in requests if not url.startswith("data:")] == [page.url]
    widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
    assert len(widths) == 5
    assert min(widths) > 500
    for width in (800, 360):
        page.set_viewport_size({"width": width, "height": 600})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    page.set_viewport_size({"width": 1280, "height": 800})
    first = page.locator(".facts").bounding_box()
    assert first["y"] + first["height"] <= 800
    assert shlex.split(page.inner_text("#next-step"))[:3] == ["cia", "protect", FOLDER]


def test_neither_the_page_nor_the_document_holds_the_seed(audited):
    page = Path(audited.report).read_text("utf-8")
    assert str(SEED) not in page + audited.model_dump_json()
    assert str(Path(audited.run).parent) not in page
    assert re.search(r"federation\.rounds</td><td[^>]*>3<", page)


def test_report_writes_the_stored_audit_again(cia, audited):
    document = cia.json("report", audited.run, "--out", "copy.html")
    assert document == json.loads(audited.model_dump_json()) | {"report": "copy.html"}
    cia.ok("report", audited.run, "--out", "copy.html")
    drawings = re.compile(r'src="data:[^"]*"')
    first, second = (Path(path).read_text("utf-8") for path in (audited.report, "copy.html"))
    assert drawings.sub("", first) == drawings.sub("", second)


@pytest.mark.slow
def test_report_audits_a_run_that_has_had_no_audit(cia, run):
    assert "Verdict" in cia.ok("report", run).stdout
    assert "trajectory-participant" in (run / "report.html").read_text("utf-8")


def test_report_overwrites_no_other_file_and_names_a_damaged_audit(cia, run):
    Path("mine.html").write_text("<!doctype html>mine")
    assert "is not a report" in cia.refusal("report", run, "--out", "mine.html")
    (run / "audit.json").write_text('{"version": 1')
    assert "truncated" in cia.refusal("report", run)
    (run / "audit.json").write_text('{"version": 2}')
    assert "Upgrade" in cia.refusal("report", run)
