"""All that a release made public is still there, and takes the calls that it took.

Never edit an inventory. If a test here fails, it is the code that must keep the old name.
"""

from importlib import import_module

import pytest

from tests.promises import inventory, pins

# Attacks are handed these, so test_program.py looks for their attributes on real ones.
HANDED = {
    *("AttackContext", "ChainEvidence", "Observation", "ObserverContext", "PropertyContext"),
    *("Records", "Round", "Workload", "Context", "Query", "Target"),
}


def with_method_as_released(name, entry):
    """`infer` now picks its method. Given only what a release took, bar a LoRA, it picks ti-ga."""
    if name == "cia_cli.t2i.infer":
        return [[*each[:2], "..."] if each[0] == "method" else each for each in entry]
    if name == "cia t2i infer":
        return entry | {"flags": entry["flags"] | {"--method": []}}
    return entry


def each(section):
    cases = [
        pytest.param(name, with_method_as_released(name, entry), id=f"{release} {name}")
        for release, name, entry in inventory.released(section)
    ]
    assert cases
    return pytest.mark.parametrize(("name", "before"), cases)


@pytest.fixture(scope="module")
def commands():
    return inventory.commands()


@pytest.fixture(scope="module")
def plugins():
    return inventory.plugins()


@each("module")
def test_a_module_exports_its_names(name, before):
    module = import_module(name)
    assert [each for each in before if not (each in module.__all__ and hasattr(module, each))] == []


@each("function")
def test_a_function_takes_its_calls(name, before):
    assert inventory.broken_calls(before, inventory.find(name)) == []


@each("class")
def test_a_class_keeps_its_bases_constructor_and_members(name, before):
    cls = inventory.find(name)
    assert [base for base in before["bases"] if not issubclass(cls, inventory.find(base))] == []
    if before["constructor"] is not None:
        assert inventory.broken_calls(before["constructor"], cls) == []
    for method, parameters in before["methods"].items():
        assert inventory.broken_calls(parameters, getattr(cls, method)) == [], method
    if name.rpartition(".")[2] not in HANDED:
        assert set(before["attributes"]) - inventory.declared(cls) == set()


@each("command")
def test_a_command_takes_its_flags_and_arguments(commands, name, before):
    now = commands[name]
    assert before["flags"].keys() - now["flags"].keys() == set()
    assert len(now["arguments"]) >= len(before["arguments"])
    old = before["flags"] | dict(enumerate(before["arguments"]))
    for key, traits in (now["flags"] | dict(enumerate(now["arguments"]))).items():
        was = set(old.get(key, ()))
        assert "required" in was or "required" not in traits, key
        assert was - {"required"} <= set(traits), key
        assert key not in old or ("switch" in traits) == ("switch" in was), key


@each("plugin")
def test_a_built_in_plugin_keeps_its_name_and_options(plugins, name, before):
    assert set(before) - set(plugins[name]) == set()


@each("document")
def test_a_published_schema_keeps_its_keys(name, before):
    assert pins.lost(before, inventory.schema_shape(name)) == []


def test_the_shipped_profiles_keep_their_names():
    assert {name for _, name, _ in inventory.released("profile")} <= set(inventory.profiles())


@pytest.mark.parametrize(
    ("function", "problems"),
    [
        (lambda a, b=1, new=0, c=None, **more: None, []),
        (lambda a, b=1: None, ["c is gone"]),
        (lambda a, new=0, b=1, *, c=None: None, ["b has moved"]),
        (lambda a, *, b=1, c=None: None, ["b is now KEYWORD_ONLY"]),
        (lambda a, b=2, *, c: None, ["b has lost its default", "c has lost its default"]),
        (lambda a, b=1, *, c=None, new: None, ["new is required"]),
    ],
)
def test_additions_pass_and_changes_do_not(function, problems):
    before = inventory.parameters(lambda a, b=1, *, c=None: None)
    assert inventory.broken_calls(before, function) == problems
