"""Imports flow one way, and only the promised names are public."""

import ast
import importlib.util
import pkgutil
from pathlib import Path

import pytest

import dnnlpy as dn

ROOT = Path(dn.__file__).parent
# A part may import those in later rows.
ROWS = [
    ["__main__"],
    ["_cli", "torch"],
    ["_timing"],
    ["verify"],
    ["__init__"],
    ["_load"],
    ["_interop"],
    ["_model"],
    ["_graph"],
    ["_functional"],
    ["_dask"],
    ["_primitives"],
    ["_runtime", "post", "_operations"],
    ["tuning"],
    ["codegen"],
    ["ir", "_reference", "_benchdnn"],
    ["_problems"],
]
ROW_OF = {part: i for i, row in enumerate(ROWS) for part in row}
OWNERS = {
    "dpctl": {"_runtime"},
    "torch": {"_interop", "torch"},
    "dask": {"_dask"},
    "rich": {"_cli"},
    **{peer: set() for peer in ("dpnp", "scipy", "onnxruntime", "openvino")},
}


def imports():
    """Pairs of a part of the package, and the path of a name that it imports."""
    for path in ROOT.rglob("*.py"):
        place = path.relative_to(ROOT).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from ((place[0], alias.name.split(".")) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                package = ".".join(["dnnlpy", *place[:-1]])
                module = importlib.util.resolve_name(
                    "." * node.level + (node.module or ""), package
                )
                yield from ((place[0], [*module.split("."), alias.name]) for alias in node.names)


def test_imports_flow_downwards():
    edges = {
        (part, name[1] if name[1:] and name[1] in ROW_OF else "__init__")
        for part, name in imports()
        if name[0] == "dnnlpy"
    }
    assert not {(a, b) for a, b in edges if a != b and ROW_OF[a] >= ROW_OF[b]}


def test_each_library_stays_with_its_owner():
    assert not [(part, name) for part, name in imports() if part not in OWNERS.get(name[0], {part})]


@pytest.mark.parametrize("name", ["ir", "codegen", "tuning", "verify"])
def test_a_public_package_has_only_private_modules(name):
    assert all(m.name.startswith("_") for m in pkgutil.iter_modules(getattr(dn, name).__path__))


def test_the_package_shows_only_what_it_exports():
    shown = {name for name in dir(dn) if not name.startswith("_")}
    assert shown - {"kernels", "torch", "verify"} == set(dn.__all__)
