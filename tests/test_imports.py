"""Imports flow one way, and only the promised names are public."""

import ast
import functools
import graphlib
import importlib.machinery
import importlib.util
from pathlib import Path

import pytest

import dnnlpy as dn

ROOT = Path(dn.__file__).parent
# A part may import those in later rows.
ROWS = [
    ["__main__"],
    ["_cli", "torch", "onnxruntime"],
    ["_timing"],
    ["verify"],
    ["__init__"],
    ["_load"],
    ["_model_cache"],
    ["_saved"],
    ["_interop"],
    ["_model"],
    ["_graph"],
    ["_functional", "ndimage"],
    ["_dask"],
    ["_primitives"],
    ["_runtime", "post", "_operations"],
    ["tuning"],
    ["codegen"],
    ["ir", "_reference", "_benchdnn"],
    ["_problems"],
    ["_sizes"],
]
ROW_OF = {part: i for i, row in enumerate(ROWS) for part in row}
OWNERS = {
    "dpctl": {"_runtime"},
    "torch": {"_interop", "torch"},
    "dask": {"_dask"},
    "rich": {"_cli"},
    **{peer: set() for peer in ("dpnp", "scipy", "onnxruntime", "openvino")},
}
PUBLIC_MODULES = {"codegen", "ir", "ndimage", "onnxruntime", "post", "torch", "tuning", "verify"}
# Each module's path within the package, such as ("ir", "_expr") or ("ir", "__init__").
SOURCES = {path.relative_to(ROOT).with_suffix("").parts: path for path in ROOT.rglob("*.py")}


def imports_of(place, text):
    """The full path of each name that a module imports, in its functions too."""
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = ".".join(["dnnlpy", *place[:-1]])
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from ([*module.split("."), alias.name] for alias in node.names)


@functools.cache
def imports_by_module():
    return {
        place: list(imports_of(place, path.read_text(encoding="utf-8")))
        for place, path in SOURCES.items()
    }


def imports():
    """Pairs of a part of the package, and the path of a name that it imports."""
    return [(place[0], name) for place, names in imports_by_module().items() for name in names]


def circle_in(modules):
    """A circle of imports among the modules, or None."""

    def defining_module(name):
        """The name is a module or a package, or else a member of one."""
        path = tuple(name[1:])
        places = (path, (*path, "__init__"), path[:-1], (*path[:-1], "__init__"))
        return next((place for place in places if place in modules), None)

    graph = {
        place: {defining_module(name) for name in names if name[0] == "dnnlpy"}
        for place, names in modules.items()
    }
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return [".".join(place) for place in error.args[1]]
    return None


def follows_underscore_rule(place):
    """Exactly one part of a private module's path has a leading underscore."""
    parts = [part for part in place if not part.startswith("__")]
    private = sum(part.startswith("_") for part in parts)
    return private == 1 or not parts or ".".join(parts) in PUBLIC_MODULES


def test_no_modules_import_each_other_in_a_circle():
    assert circle_in(imports_by_module()) is None


@pytest.mark.parametrize(
    ("last", "is_circle"),
    [
        ("from ._first import name", True),
        ("def late():\n    from . import _first", True),
        ("from dnnlpy.ir import exported", True),
        ("import numpy", False),
    ],
)
def test_a_planted_circle_is_found(last, is_circle):
    texts = {"__init__": "from ._first import a", "_first": "from . import _last", "_last": last}
    modules = {("ir", name): list(imports_of(("ir", name), text)) for name, text in texts.items()}
    assert (circle_in(modules) is not None) == is_circle


def test_only_the_first_private_part_of_a_path_has_an_underscore():
    assert not [place for place in SOURCES if not follows_underscore_rule(place)]
    for breach in [("helpers",), ("ir", "expr"), ("_runtime", "_array"), ("ir", "_a", "_b")]:
        assert not follows_underscore_rule(breach)


def test_imports_flow_downwards():
    edges = {
        (part, name[1] if name[1:] and name[1] in ROW_OF else "__init__")
        for part, name in imports()
        if name[0] == "dnnlpy"
    }
    assert not {(a, b) for a, b in edges if a != b and ROW_OF[a] >= ROW_OF[b]}


def test_each_library_stays_with_its_owner():
    assert not [(part, name) for part, name in imports() if part not in OWNERS.get(name[0], {part})]


def test_the_package_shows_only_what_it_exports():
    shown = {name for name in dir(dn) if not name.startswith("_")}
    assert shown - {"ndimage", "onnxruntime", "torch", "verify"} == set(dn.__all__)


def test_a_checkout_does_not_hide_the_package_named_kernels(tmp_path):
    """transformers imports it, and `python -m` puts the current folder first on the path."""
    (tmp_path / "kernels").mkdir()
    (tmp_path / "kernels" / "__init__.py").touch()
    path = [str(Path(__file__).parents[1]), str(tmp_path)]
    found = importlib.machinery.PathFinder.find_spec("kernels", path)
    assert Path(found.origin).is_relative_to(tmp_path)
