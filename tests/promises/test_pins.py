"""Seeded commands give the keys that they gave in the release, and the same figures.

Keys stay for ever. Figures may change on purpose, and pins.py says how to pin them again.
CIA_EXACT_PINS=1 compares them to the last digit, which holds on one processor with one thread.
"""

import pytest

from tests.promises import pins

NAMES = [
    pytest.param(name, marks=[pytest.mark.slow] * name.startswith("t2i")) for name in pins.CASES
]


@pytest.mark.parametrize("name", NAMES)
def test_no_key_is_lost(bench, name):
    assert pins.lost(pins.read("keys")[name], pins.shape(bench.document(name))) == []


@pytest.mark.parametrize("name", NAMES)
def test_the_figures_are_the_pinned_ones(bench, name):
    pinned, now = pins.read(f"figures/{name}"), pins.figures(bench.document(name))
    assert pins.moved(pinned, now, pins.slack_unless_exact(pins.CASES[name].slack)) == {}


def test_every_pinned_entry_still_has_its_command():
    assert pins.read("keys").keys() == pins.CASES.keys()


def test_a_new_key_passes_and_a_lost_or_retyped_one_does_not():
    before = pins.shape({"rows": [{"a": None, "b": 1}, {"a": {"c": 0.5}, "b": 2}], "name": "x"})
    grown = pins.shape({"rows": [{"a": {"c": 1, "d": 1}, "b": 1}], "name": "y", "new": 1})
    assert pins.lost(before, grown) == []
    shrunk = pins.shape({"rows": [{"a": {}, "b": "1"}]})
    assert pins.lost(before, shrunk) == [".name", ".rows[].a.c", ".rows[].b"]


def test_rounding_passes_and_a_moved_figure_does_not():
    def with_auc(value):
        return pins.figures({"auc": {"value": value, "low": 0.55, "high": 0.65}})

    assert pins.moved(with_auc(0.6), with_auc(0.6001), slack=0.002) == {}
    assert list(pins.moved(with_auc(0.6), with_auc(0.6001))) == [".auc"]
    assert list(pins.moved(with_auc(0.6), with_auc(0.61), slack=0.002)) == [".auc"]
