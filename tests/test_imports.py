"""The source keeps to the package table of docs/architecture.md. Imports inside functions count too."""

import ast
import graphlib
import importlib.util
import re
import shutil

import pytest

from tests.support import ROOT

CONNECTORS = "connectors/"
ONLY_IMPORTER = {"nixl": "transport", "vllm": CONNECTORS, "transformers": CONNECTORS}
# Beside the table: modules such as `errors` come before every package, the exports after the engine and
# its server, and `python -m hisparse` belongs to the commands.
BASE, EXPORTS = "the base modules", "hisparse/__init__.py"
DECIDERS = ["admission", "banks", "host_pages", "ledger", "placement", "residency", "source", "tables"]
# What the table's order would allow, but the design does not.
NEVER = {
    "hisparse.offload": ["hisparse.kernels.attention", "hisparse.kernels.body", "hisparse.kernels.backend"],
    "hisparse.kernels.rows": ["hisparse.kernels.attention", "hisparse.kernels.body"],
    "hisparse_vllm": ["hisparse.cache", "hisparse.engine", "hisparse.models"],
} | {f"hisparse.offload.{name}": ["torch", "hisparse.kernels", "hisparse.offload.rows"] for name in DECIDERS}


def documented_order(root):
    table = (root / "docs/architecture.md").read_text().split("\n## Packages\n")[1].split("\n## ")[0]
    order = [BASE, *re.findall(r"^\| `([\w/]+)` \|", table, re.MULTILINE)]
    order.insert(order.index("server") + 1, EXPORTS)
    return order


def find_modules(root):
    """Each module's file, by its dotted name."""
    files = {path.relative_to(root): path for path in (root / "hisparse").rglob("*.py")}
    files |= {path.relative_to(root / CONNECTORS): path for path in (root / CONNECTORS).rglob("*.py")}
    return {".".join(name.with_suffix("").parts).removesuffix(".__init__"): files[name] for name in files}


def package_of(path, root):
    match path.relative_to(root).parts:
        case ("connectors", *_):
            return CONNECTORS
        case (_, "__init__.py"):
            return EXPORTS
        case (_, "__main__.py"):
            return "cli"
        case (_, _):
            return BASE
        case (_, package, *_):
            return package


def imported_by(name, modules):
    parent = name if modules[name].name == "__init__.py" else name.rpartition(".")[0]
    for node in ast.walk(ast.parse(modules[name].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), parent)
            for member in (f"{source}.{alias.name}" for alias in node.names):
                yield member if member in modules else source


def within(name, package):
    return f"{name}.".startswith(f"{package}.")


def violations(root):
    order, modules = documented_order(root), find_modules(root)
    package = {name: package_of(path, root) for name, path in modules.items()}
    if unlisted := sorted(set(package.values()) ^ set(order)):
        return [f"the table and the source disagree about {name}" for name in unlisted]
    imports, found = {name: sorted(set(imported_by(name, modules))) for name in modules}, []
    for name, others in imports.items():
        for other in others:
            if other in modules and order.index(package[other]) > order.index(package[name]):
                found.append(f"{name} imports {other}, which is below it")
            if (owner := ONLY_IMPORTER.get(other.partition(".")[0])) and owner != package[name]:
                found.append(f"{name} imports {other}, which only {owner} may")
            if any(within(name, own) and within(other, part) for own in NEVER for part in NEVER[own]):
                found.append(f"{name} imports {other}, which it must not see")
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        found.append(f"a cycle: {' <- '.join(error.args[1])}")
    return found


def test_imports_run_one_way():
    assert violations(ROOT) == []
    assert set(NEVER) <= set(find_modules(ROOT))


@pytest.fixture
def tree(tmp_path):
    """The real table, and a few empty modules in each of its packages."""
    (tmp_path / "docs").mkdir()
    shutil.copy(ROOT / "docs/architecture.md", tmp_path / "docs")
    folders = {path.parent.relative_to(ROOT) for path in find_modules(ROOT).values()}
    for folder in sorted(folders):
        (tmp_path / folder).mkdir(parents=True)
        for name in ("__init__.py", "first.py", "second.py"):
            (tmp_path / folder / name).touch()
    (tmp_path / "hisparse/cache/second.py").write_text("import hisparse.cache.first")
    assert violations(tmp_path) == []
    return tmp_path


@pytest.mark.parametrize(
    ("file", "source", "complaint"),
    [
        ("cache/first.py", "import hisparse.engine.first", "imports hisparse.engine.first, which is below"),
        ("cache/first.py", "def late():\n    from hisparse import engine", "hisparse.engine, which is below"),
        ("cache/first.py", "from ..server.first import name", "hisparse.server.first, which is below"),
        ("cache/first.py", "from hisparse import Engine", "imports hisparse, which is below"),
        ("first.py", "from hisparse.layout import first", "hisparse.layout.first, which is below"),
        ("cli/first.py", "import hisparse_vllm", "hisparse_vllm, which is below"),
        ("cache/first.py", "def late():\n    from . import second", "a cycle: hisparse.cache."),
        ("cache/first.py", "import nixl", "nixl, which only transport may"),
        ("cli/first.py", "from vllm.config import name", "vllm.config, which only connectors/ may"),
        ("models/first.py", "import transformers", "transformers, which only connectors/ may"),
        ("offload/guest/first.py", "from hisparse.kernels.body import first", "which it must not see"),
        ("offload/ledger.py", "import torch", "torch, which it must not see"),
        ("planner/first.py", "from hisparse.bench import first", "hisparse.bench.first, which is below"),
        ("extra/first.py", "", "disagree about extra"),
    ],
)
def test_a_planted_violation_is_found(tree, file, source, complaint):
    path = tree / "hisparse" / file
    path.parent.mkdir(exist_ok=True)
    path.write_text(source)
    (found,) = violations(tree)
    assert complaint in found
