"""The backend of `torch.compile(model, backend="dnnlpy")`.

AOTAutograd first turns the model into ATen graphs that have no in-place operator, with autocast's
conversions written out and the gradients derived. So layers can be fused and moved freely.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule

from ..._problems import arguments, torch_views
from ..._runtime import discovery, log
from ..torch_release import explaining_missing_names

with explaining_missing_names():
    from torch._dynamo.backends.common import aot_autograd

    from .interpolate import keep_interpolation_whole
    from .layers import Settings
    from .rewrite import rewrite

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
    algorithm = arguments.choice("algorithm", chosen["algorithm"], ("auto", "direct"))
    if not (chosen["report"] is None or callable(chosen["report"])):
        raise TypeError(f"report must be a function such as print, not {chosen['report']!r}")
    device = discovery.resolve(chosen["device"])
    settings = Settings(discovery.for_host_data(device) if device else "reference", algorithm)
    lower = partial(_lower, settings, chosen["report"])
    backend = aot_autograd(
        inference_compiler=partial(lower, "inference"),
        fw_compiler=partial(lower, "forward"),
        bw_compiler=partial(lower, "backward"),
    )
    keep_interpolation_whole(module)
    return _refusing_duals(backend(module, example_inputs))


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
    settings: Settings, listener: Any, kind: str, module: GraphModule, _examples: Sequence[Any]
) -> Callable[[list[Any]], Any]:
    lasting = set()
    if kind == "inference":  # in training, weights change too often to be worth keeping packed
        inputs = module.graph.find_nodes(op="placeholder")
        metadata: Any = torch._guards.TracingContext.get().fw_metadata
        lasting = {inputs[i] for i in metadata.static_input_indices}  # parameters and buffers
    graph, report = rewrite(module.graph, kind, lasting, settings)
    if listener:
        listener(report)
    if log.is_verbose():
        log.report(str(report))
    forward = GraphModule(module, graph).forward

    def run(inputs: list[Any]) -> Any:
        return forward(*inputs)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run
