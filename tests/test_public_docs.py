import inspect
import re
from importlib import import_module
from importlib.util import find_spec

import pytest

from tests import pages

PARTS = ["", ".plugin", ".flower", ".t2i", ".trainer", *[".nvflare"] * bool(find_spec("nvflare"))]
MODULES = [import_module(f"cia_cli{part}") for part in PARTS]
PUBLIC = {name: getattr(module, name) for module in MODULES for name in module.__all__}
OURS = {n: o for n, o in PUBLIC.items() if getattr(o, "__module__", "").startswith("cia_cli")}


def undocumented(function, text):
    names = (name for name in inspect.signature(function).parameters if name != "self")
    # In backticks, under Args, or as a field with a docstring of its own.
    forms = r'`{0}\b|^ +{0}: [^=|\n]*(\.$| \w+ \w+ )|^    {0}: .*\n    """'
    return [n for n in names if n[0] != "_" and not re.search(forms.format(n), text, re.MULTILINE)]


def test_the_reference_has_every_public_name():
    headings = re.findall(r"^### (\w+)$", pages.text("docs/python-reference.md"), re.MULTILINE)
    assert set(PUBLIC) - set(headings) == set()


@pytest.mark.parametrize("name", OURS)
def test_every_public_argument_is_documented(name):
    thing = OURS[name]
    if not inspect.isclass(thing):
        assert undocumented(thing, thing.__doc__) == []
        return
    ours = [each for each in thing.__mro__ if each.__module__.startswith("cia_cli")]
    assert undocumented(thing, "".join(map(inspect.getsource, ours))) == []
    overview = "".join(each.__doc__ or "" for each in ours)
    for method, function in inspect.getmembers(thing, inspect.isfunction):
        inherited = any(hasattr(base, method) for base in thing.__mro__ if base not in ours)
        if method[0] != "_" and not inherited:
            assert undocumented(function, f"{overview}{function.__doc__}") == [], method
