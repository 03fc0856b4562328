"""Whatever worked with release 0.1.0 still does. New names and new optional parameters are allowed."""

import importlib.machinery
import json
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

import hisparse
from tests.released import surface

API = Path(__file__).parent / "data" / "api"


def released(part):
    return json.loads((API / f"{part}.json").read_text())


def breaks(old, new):
    """What a user of the `old` description would trip over in the `new`."""
    found = []
    for name, before in old.items():
        if (after := new.get(name)) is None:
            found.append(f"{name} is gone")
        elif isinstance(before, str) or isinstance(after, str) or before.keys() != after.keys():
            found += [f"{name} was {before}, and is {after}"] * (before != after)
        elif "bases" in before:
            found += [f"{name} is no {base}" for base in before["bases"] if base not in after["bases"]]
        else:
            found += [
                f"{name}: {text}" for text in parameter_breaks(before["parameters"], after["parameters"])
            ]
    return found


def parameter_breaks(old, new):
    for name, traits in new.items():
        if traits.get("required") and not old.get(name, {}).get("required"):
            yield f"{name} is now required"
    for name, traits in old.items():
        if name not in new:
            yield f"{name} is gone"
            continue
        for trait, before in traits.items():
            after = new[name].get(trait)
            kept = set(before) <= set(after or before) if trait == "choices" else before == after
            repeatable = (trait, before, after) == ("takes", "one", "many")  # Once is still enough.
            if not kept and not repeatable and trait != "required":
                yield f"{name} had {trait} {before}, and has {after}"


@pytest.fixture(scope="module")
def engine(folder):
    settings = hisparse.EngineSettings(max_context=512, offload="always", device="cpu")
    with hisparse.Engine(folder, settings) as engine:
        yield engine


@pytest.fixture
def quick_transformers(monkeypatch):
    """Signatures need none of transformers, which is slow to import. Unless it is loaded, mocks stand in."""
    if "transformers" in sys.modules:
        yield
        return
    loader = SimpleNamespace(create_module=lambda _: mock.MagicMock(__path__=[]), exec_module=lambda _: None)

    def find_spec(name, *_):
        return importlib.machinery.ModuleSpec(name, loader) if name.split(".")[0] == "transformers" else None

    monkeypatch.setattr(sys, "meta_path", [SimpleNamespace(find_spec=find_spec), *sys.meta_path])
    yield
    for name in list(sys.modules):
        if name.split(".")[0] in ("transformers", "hisparse_transformers"):
            del sys.modules[name]


def test_exports_and_the_imports_that_the_docs_showed(quick_transformers):
    old = released("exports")
    new = {name: surface.export(surface.imported(name), "parameters" in old[name]) for name in old}
    assert breaks(old, new) == []
    for module, _, name in (name.rpartition(".") for name in old):
        assert "." in module or name in surface.imported(f"{module}.__all__")


def test_methods_properties_and_fields(engine):
    old, owners, new = released("members"), surface.live_objects(engine), {}
    for name in old:
        owner, path = name.split(": ")
        new[name] = surface.member(owners[owner], path)
    assert breaks(old, new) == []


def test_commands_and_their_flags():
    assert breaks(released("commands"), surface.commands()) == []


def test_routes(engine):
    assert breaks(released("routes"), surface.routes(engine)) == []


def test_metrics_with_their_types_and_labels(engine):
    assert breaks(released("metrics"), surface.metrics(engine)) == []


def test_the_vllm_connectors_keys():
    assert breaks(released("vllm"), surface.vllm_keys()) == []


@pytest.mark.parametrize(
    ("changed", "complaint"),
    [
        (lambda a, b=1, *, c=2: 0, None),
        (lambda a=0, b=1, c=2, d=3: 0, None),
        (lambda a, b=1: 0, "c is gone"),
        (lambda a, b=1, *, c=2, d: 0, "d is now required"),
        (lambda a, b, *, c=2: 0, "b is now required"),
        (lambda a, b=5, *, c=2: 0, "b had default 1, and has 5"),
        (lambda a, d=0, b=1, *, c=2: 0, "b had position 1, and has 2"),
        (lambda a, *, b=1, c=2: 0, "b had position 1, and has None"),
        (lambda a, /, b=1, *, c=2: 0, "a had keyword True"),
    ],
)
def test_a_planted_change_of_a_signature_is_judged_rightly(changed, complaint):
    found = breaks({"f": surface.parameters(lambda a, b=1, *, c=2: 0)}, {"f": surface.parameters(changed)})
    assert complaint in found[0] if complaint else found == []


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("route", None),
        ("attribute", {"parameters": {}}),
        ("gauge by (pool)", "gauge by ()"),
        ({"bases": ["HisparseError", "ValueError"]}, {"bases": ["HisparseError"]}),
        ({"parameters": {"--p": {"choices": ["a", "b"]}}}, {"parameters": {"--p": {"choices": ["a", "c"]}}}),
    ],
)
def test_other_planted_changes_are_found(old, new):
    assert len(breaks({"name": old}, {"name": new})) == 1
