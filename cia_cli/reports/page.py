"""An audit as one HTML file that needs nothing else."""

import base64
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from cia_cli.base.names import spelt_out
from cia_cli.reports import plots, privacy, sign_off, wording
from cia_cli.reports.figures import decimal, percent
from cia_cli.reports.recovery import account
from cia_cli.reports.summaries import summary
from cia_cli.schema.documents.audit import AuditDocument
from cia_cli.verdict.severity import RULE, severity
from cia_cli.verdict.steps import next_steps

OPENING = "<!doctype html><!-- cia report -->"


def _embedded(picture: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(picture).decode()}"


_PAGES = Environment(
    loader=PackageLoader("cia_cli.reports", "."),
    autoescape=True,
    finalize=lambda value: spelt_out(value) if type(value) is str else value,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_PAGES.filters.update(percent=percent, decimal=decimal, rate=wording.rate, account=account)
_PAGES.filters.update(embedded=_embedded, svg=lambda picture: _embedded(picture, "svg+xml"))


def filled(template: str, **values: object) -> str:
    return OPENING + _PAGES.get_template(template).render(values)


def render(audit: AuditDocument) -> str:
    methods = list(dict.fromkeys(t.method for each in audit.adversaries for t in each.tried))
    # The page may be passed on, so it names no folder.
    name, level = Path(audit.run).resolve().name, audit.severity or severity(audit)
    shown = {"name": name, "level": level, "steps": next_steps(audit, name), "methods": methods}
    helpers = {"say": wording, "sign_off": sign_off, "plots": plots, "summary": summary}
    return filled("report.html", audit=audit, rule=RULE, privacy=privacy, **shown, **helpers)
