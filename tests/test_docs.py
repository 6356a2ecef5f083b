"""The docs match the code, and their links hold. `make docs` writes the generated pages again."""

import json
import re
from collections import Counter
from functools import cache
from itertools import pairwise

import pytest
from markdown_it import MarkdownIt

from benchmarks import records_needed
from docs import generate
from tests import pages

PAGES = [*sorted(pages.ROOT.glob("*.md")), *sorted(generate.DOCS.glob("*.md"))]


def keys(schema):
    """The keys of each object. The rest of a schema varies with Pydantic's version."""
    objects = {"": schema, **schema.get("$defs", {})}
    return {name: list(each.get("properties", ())) for name, each in objects.items()}


@cache
def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text("utf-8"))


def links(page):
    inline = (each for token in tokens(page) for each in token.children or ())
    targets = (each.attrGet("href") or each.attrGet("src") for each in inline)
    return [each for each in targets if each and not each.startswith(("http:", "https:"))]


def anchors(page):
    """Those of its headings, as GitHub spells them."""
    seen = Counter()
    for opening, heading in pairwise(tokens(page)):
        if opening.type == "heading_open":
            name = re.sub(r"[^\w -]", "", heading.content.lower()).replace(" ", "-")
            yield f"{name}-{seen[name]}" if seen[name] else name
            seen[name] += 1


def leads_somewhere(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target.resolve()))


@pytest.mark.parametrize("name", generate.PAGES)
def test_generated_pages_are_current(name):
    assert (generate.DOCS / name).read_text("utf-8") == generate.PAGES[name]()


def test_published_schemas_have_the_documents_keys():
    files = (generate.DOCS / "schemas").glob("*.json")
    published = {file.stem: keys(json.loads(file.read_text())) for file in files}
    assert published == {name: keys(schema) for name, schema in generate.schemas().items()}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    assert [link for link in links(page) if not leads_somewhere(link, page)] == []


def test_the_pages_that_the_code_names_exist():
    folders = ("cia_cli", "plugins", "profiles", "examples", "benchmarks")
    files = (file for name in folders for file in (pages.ROOT / name).rglob("*"))
    texts = (file.read_text("utf-8") for file in files if file.suffix in (".py", ".toml", ".html"))
    named = {link for text in texts for link in re.findall(r"docs/[\w-]+\.md(?:#[\w-]+)?", text)}
    assert "docs/limits.md" in named
    assert [link for link in named if not leads_somewhere(link, pages.ROOT / "README.md")] == []


def test_the_readme_leads_to_every_page():
    listed = {link.partition("#")[0] for link in links(pages.ROOT / "README.md")}
    assert {f"docs/{page.name}" for page in generate.DOCS.glob("*.md")} - listed == set()


def test_the_table_of_limits_is_the_computed_one():
    rows = [records_needed.COLUMNS, *records_needed.rows()]
    header, *body = (f"| {' | '.join(row)} |\n" for row in rows)
    rule = "|---" * len(records_needed.COLUMNS) + "|\n"
    assert "".join([header, rule, *body, "\n"]) in pages.text("docs/limits.md")
