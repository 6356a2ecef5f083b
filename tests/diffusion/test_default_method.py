"""The attack that runs where none is named follows from the specs, and not from their names."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from cia_cli.pictures.matching import Match
from cia_cli.pictures.request import Asked, Request
from cia_cli.schema.registry import installed
from cia_cli.schema.specs import T2IAttack


def default_for(base):
    return Request.create(Asked("model", None, base, None, "pixels", {})).default_method


def test_the_default_depends_on_whether_there_is_a_reference():
    assert (default_for(None), default_for("base")) == ("ti-ga", "weight-change")


def test_a_plugin_with_a_higher_preference_becomes_the_default(monkeypatch):
    own = replace(installed().find(T2IAttack, "reference"), name="own", preference=9)
    monkeypatch.setattr(installed(), "specs", [*installed().specs, own])
    assert (default_for(None), default_for("base")) == ("ti-ga", "own")


@pytest.mark.parametrize(
    ("held", "default"),
    [
        (["ti-ga", "reference", "weight-change"], "weight-change"),
        (["loss", "ti-ga", "reference"], "reference"),
        (["loss", "ti-ga"], "ti-ga"),
        (["pia", "loss", "no longer installed"], "pia"),
    ],
)
def test_a_calibration_defaults_to_the_most_preferred_that_it_holds(held, default):
    assert Match(None, SimpleNamespace(methods=dict.fromkeys(held))).default_method == default
