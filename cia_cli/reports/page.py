"""An audit as one HTML file that needs nothing else."""

import base64
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from cia_cli.base.names import spelt_out
from cia_cli.reports import plots, sign_off, wording
from cia_cli.reports.figures import decimal, percent
from cia_cli.reports.property_plots import score_over_time
from cia_cli.reports.summaries import summary
from cia_cli.schema.documents.audit import AuditDocument

OPENING = "<!doctype html><!-- cia report -->"


def render(audit: AuditDocument) -> str:
    environment = Environment(
        loader=PackageLoader("cia_cli.reports", "."),
        autoescape=True,
        finalize=lambda value: spelt_out(value) if type(value) is str else value,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(percent=percent, decimal=decimal, rate=wording.rate, svg=_svg)
    methods = list(dict.fromkeys(t.method for each in audit.adversaries for t in each.tried))
    name = Path(audit.run).resolve().name
    page = environment.get_template("report.html").render(
        audit=audit,
        name=name,
        level=sign_off.severity(audit),
        # The page may be passed on, so it names no folder.
        steps=sign_off.next_steps(audit, name),
        sign_off=sign_off,
        methods=methods,
        plots=plots,
        say=wording,
        summary=summary,
        score_over_time=score_over_time,
    )
    return OPENING + page


def _svg(drawing: bytes) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(drawing).decode()
