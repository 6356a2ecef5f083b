"""The generated pages match the code. `make docs` brings them up to date."""

import json
import re

import pytest

from docs import generate

PAGES = [generate.DOCS.parent / "README.md", *sorted(generate.DOCS.glob("*.md"))]


def keys(schema):
    """The keys of each object. The rest of a schema varies with Pydantic's version."""
    objects = {"": schema, **schema.get("$defs", {})}
    return {name: list(each.get("properties", ())) for name, each in objects.items()}


def test_command_reference_is_current():
    assert (generate.DOCS / "commands.md").read_text("utf-8") == generate.command_reference()


def test_published_schemas_have_the_documents_keys():
    files = (generate.DOCS / "schemas").glob("*.json")
    published = {file.stem: keys(json.loads(file.read_text())) for file in files}
    assert published == {name: keys(schema) for name, schema in generate.schemas().items()}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
