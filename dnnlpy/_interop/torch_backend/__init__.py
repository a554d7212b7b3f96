"""The backend of `torch.compile(model, backend="dnnlpy")`.

AOTAutograd first turns the model into ATen graphs that have no in-place operator, with autocast's
conversions written out and the gradients derived. So layers can be fused and moved freely.
`stages` sorts a graph's nodes into pieces, and `writer` translates a piece into our graph, through
the table in `operators`, once for each class of shapes.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from ..._graph.settings import Settings
from ..._problems import arguments, torch_views
from ..._runtime import discovery, log
from ..._runtime.discovery import Device
from ..torch_release import explaining_missing_names

with explaining_missing_names():
    from torch._dynamo.backends.common import aot_autograd

    from .assemble import assemble
    from .bypass import Bypass
    from .dropout import split_dropout
    from .interpolate import keep_interpolation_whole
    from .nodes import aten, traced
    from .piece import Piece
    from .recurrent import keep_recurrences_whole
    from .report import report_on
    from .saving import partition
    from .sizes import is_dense_tensor, symbols_in
    from .stages import Stages
    from .writer import IS_TRAINED

_DEFAULTS = {"device": None, "algorithm": "auto", "report": None}


@explaining_missing_names()
def compile_graph(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """`options` may hold `device`, `algorithm` and `report`. Every `mode` gives the same code."""
    for name in options or ():
        arguments.choice("an option of the dnnlpy backend", name, tuple(_DEFAULTS))
    chosen: dict[str, Any] = {**_DEFAULTS, **(options or {})}
    settings = Settings.parse("float32", chosen["algorithm"])
    if not (chosen["report"] is None or callable(chosen["report"])):
        raise TypeError(f"report must be a function such as print, not {chosen['report']!r}")
    device = discovery.resolve(chosen["device"])
    config = torch._functorch.config
    if config.bundled_autograd_cache and config.force_autograd_cache:
        raise NotImplementedError(
            "aot_compile has to serialise what a backend gives it, and dnnlpy's programs live on "
            "a device; save the model with torch.export.save, and open that file with dnnlpy.load"
        )
    bypass = Bypass(module, example_inputs)
    device = device and discovery.for_host_data(device)
    lower = partial(_lower, device, settings, chosen["report"], bypass)
    backend = aot_autograd(
        inference_compiler=partial(lower, "inference"),
        fw_compiler=partial(lower, "forward"),
        bw_compiler=partial(lower, "backward"),
        partition_fn=explaining_missing_names()(partition),
    )
    keep_interpolation_whole(module)
    keep_recurrences_whole(module)
    wrapped = backend(module, example_inputs)
    return _refusing_duals(bypass.function or wrapped)


def _refusing_duals(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """A graph is traced without its inputs' tangents, so running it would drop them."""
    forward_ad = torch.autograd.forward_ad
    _ = forward_ad._current_level  # a release that lacks this is refused now, and not in a call

    def run(*inputs: Any) -> Any:
        if forward_ad._current_level >= 0:
            for tensor in filter(torch_views.is_tensor, inputs):
                torch_views.refuse_dual("an input or weight of the compiled model", tensor)
        return compiled(*inputs)

    return run


@explaining_missing_names()
def _lower(
    device: Device | None,
    settings: Settings,
    listener: Any,
    bypass: Bypass,
    kind: str,
    module: GraphModule,
    _examples: Sequence[Any],
) -> Callable[[list[Any]], Any]:
    split_dropout(module.graph)
    lasting = set() if kind == "backward" else _sort_inputs(module.graph, kind, device)
    stages = Stages(module.graph)
    report = report_on(kind, stages)
    if listener:
        listener(report)
    if log.is_verbose():
        log.report(str(report))
    forward = assemble(module, stages, lasting, partial(Piece, device=device, settings=settings))
    if kind == "inference":
        bypass.offer(module.graph, stages, forward)

    def run(inputs: list[Any]) -> Any:
        return forward(inputs)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def _sort_inputs(graph: Graph, kind: str, device: Device | None) -> set[Node]:
    """Marks what is trained, and gives the parameters and buffers that are worth packing once."""
    inputs = graph.find_nodes(op="placeholder")
    metadata: Any = torch._guards.TracingContext.get().fw_metadata
    # With tensor subclasses or effects there are more inputs than the metadata describes.
    is_described = len(inputs) == len(metadata.input_info)
    facts = dict(zip(inputs, metadata.input_info, strict=True)) if is_described else {}
    for node in graph.nodes if kind == "forward" else ():
        is_trained = node in facts and facts[node].requires_grad
        node.meta[IS_TRAINED] = is_trained or any(n.meta[IS_TRAINED] for n in node.all_input_nodes)
    if device is None or not (is_described or kind == "inference"):
        return set()
    parameters = [inputs[i] for i in metadata.static_input_indices]
    return {
        node
        for node in (*parameters, *graph.find_nodes(op="get_attr"))
        if is_dense_tensor(traced(node)) and not symbols_in([node])
        if not node.meta.get(IS_TRAINED) and not (node in facts and facts[node].mutates_data)
        if not (device._reads_host and _is_only_looked_up(node))
    }


def _is_only_looked_up(table: Node) -> bool:
    """An embedding's table is read where it lies, since a copy would gain nothing."""
    return all(u.target is aten.embedding.default and u.args[0] is table for u in table.users)
