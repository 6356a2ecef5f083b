"""An audit as one HTML file that needs nothing else."""

import base64
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from cia_cli.base.names import spelt_out
from cia_cli.base.references import is_reference
from cia_cli.reports import edpb, plots, privacy, sign_off, wording
from cia_cli.reports.figures import decimal, metric, percent
from cia_cli.reports.people import leak_as_people
from cia_cli.reports.recovery import account
from cia_cli.reports.summaries import summary
from cia_cli.schema.documents.audit import AuditDocument
from cia_cli.schema.documents.signing import FollowUp, Reopening
from cia_cli.schema.profile import CODE_KEYS
from cia_cli.verdict.commands import Commands
from cia_cli.verdict.severity import RULE, severity
from cia_cli.verdict.steps import next_step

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
    name, level = Path(audit.run).resolve().name, audit.severity or severity(audit)
    facts = audit.follow_up or _as_far_as_stored(audit)
    commands = Commands(name, _without_folders(facts.reopening), facts.vouched, audit.gate)
    shown: dict[str, object] = {
        "name": name,
        "level": level,
        "methods": methods,
        "people": leak_as_people(audit),
    }
    shown |= {"step": next_step(audit, facts, commands), "tests": edpb.results(audit, commands)}
    helpers = {"say": wording, "sign_off": sign_off, "plots": plots, "summary": summary}
    helpers |= {"metric": metric}
    return filled("report.html", audit=audit, rule=RULE, privacy=privacy, **shown, **helpers)


def _without_folders(reopening: Reopening) -> Reopening:
    """The page may be passed on, so its commands name files and no folders."""
    paths = reopening.settings.keys() & {*CODE_KEYS, "records.canaries"}
    settings = reopening.settings | {key: Path(reopening.settings[key]).name for key in paths}
    plugins = [Path(each).name for each in reopening.plugins]
    return Reopening(trust=reopening.trust, plugins=plugins, settings=settings)


def _as_far_as_stored(audit: AuditDocument) -> FollowUp:
    """For an audit of a release that did not note what can be done with its run."""
    names_code = any(is_reference(str(audit.settings.get(key))) for key in CODE_KEYS)
    return FollowUp(
        source="predictions"
        if audit.from_predictions
        else "recorded"
        if audit.recorded
        else "simulated",
        reopening=Reopening(trust=names_code),
        vouched=list(audit.vouched),
    )
