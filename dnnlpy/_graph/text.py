"""Graphs as text for people to read."""

import re
from typing import Any

from .._problems import conv, pool
from .._problems.elementwise import Elementwise
from .._problems.quantized import QuantizedMatmul
from .._problems.reduce import Reduce
from .graph import FAULT, Graph, Value
from .match import number


def graph_text(graph: Graph) -> str:
    """A line for each node. Constants are folded, so only their shapes and types are shown."""
    names = {value: f"input{i}" for i, value in enumerate(graph.inputs)}
    lines = [f"{name}: {value}" for value, name in names.items()]
    names[FAULT] = "fault"

    def name_of(value: Value) -> str:
        if value.table:
            return f"table {value}"
        if not value.is_constant:
            return names[value]
        return f"constant {value}" if value.size != 1 else f"{number(value):g}"

    for i, node in enumerate(graph.nodes()):
        results = [node.result(name) for name in node.results]
        names |= {v: f"%{i}" if v.name == "dst" else f"%{i}.{v.name}" for v in results}
        inputs = ", ".join(f"{name}={name_of(value)}" for name, value in node.inputs.items())
        declared = ", ".join(f"{names[value]}: {value}" for value in results)
        lines.append(f"{declared} = [{operators(node.operation)}]({inputs})")
    return "\n".join([*lines, f"return {', '.join(map(name_of, graph.outputs))}"])


def operators(operation: Any) -> str:
    """All that an operation does, such as "conv + add + relu"."""
    before, after = (
        [step.op for step in getattr(operation, chain, ()) if step.op != "take"]
        for chain in ("pre_ops", "post_ops")
    )
    if isinstance(operation, Elementwise):
        return " + ".join(after) or "copy"
    if layers := getattr(operation, "layers", ()):
        return " + ".join(map(operators, layers))
    if isinstance(operation, QuantizedMatmul):
        before = ["rms_norm"] * (operation.norm_eps is not None)
        before += [_name(operation)] * bool(operation.paired)
    return " + ".join([*before, _name(operation), *after])


def _name(operation: Any) -> str:
    if isinstance(operation, conv.Forward):
        return "conv_transpose" if operation.transposed else "conv"
    if isinstance(operation, pool.Forward | pool.Backward):
        return f"{operation.kind}_pool" + "_backward" * isinstance(operation, pool.Backward)
    if isinstance(operation, Reduce):
        return operation.kind
    return re.sub(r"(?<=.)([A-Z])", r"_\1", type(operation).__name__).lower()
