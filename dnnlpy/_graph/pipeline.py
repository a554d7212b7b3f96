"""The order of the graph's passes."""

from collections.abc import Callable, Iterator
from functools import partial

from ..codegen._target import Target
from .graph import Graph
from .passes.activations import recognise_activations
from .passes.affine import fold_affine
from .passes.algorithms import choose_algorithms
from .passes.attention import recognise_attention
from .passes.chains import chain_convolutions
from .passes.fuse import fuse_chains
from .passes.grouped_heads import share_grouped_heads
from .passes.lift import lift_above_views
from .passes.norms import recognise_norms
from .passes.one_hot import gather_one_hots
from .passes.packed_halves import pack_halves
from .passes.packed_products import fuse_into_packed_products
from .passes.packed_weights import keep_weights_packed
from .passes.padding import fold_padding
from .passes.pixel_shuffle import shuffle_channels_last
from .passes.precision import narrow_to_bfloat16
from .passes.prologues import fuse_prologues
from .passes.quantised.dynamic import spread_dynamic_scales
from .passes.quantised.layers import sum_bytes
from .passes.quantised.movement import keep_bytes
from .passes.quantised.rescaling import fold_rescaling
from .passes.quantised.tables import tabulate
from .passes.siblings import merge_siblings
from .passes.simplify import simplify
from .passes.softmax import recognise_softmax
from .passes.upsampling import fold_upsampling
from .settings import Settings


def stages(graph: Graph, settings: Settings, target: Target) -> Iterator[tuple[str, Graph]]:
    """The graph as it was written, and then after each pass, by the pass's name."""
    passes: dict[str, Callable[[Graph], Graph]] = {
        # This merges equal nodes, so the later passes can compare values by identity.
        "simplify": simplify,
        # This comes before any pass that would compute the dequantised matrix.
        "keep_weights_packed": keep_weights_packed,
        # These come before the patterns, which would absorb the scales of a quantisation.
        "keep_bytes": keep_bytes,
        "sum_bytes": sum_bytes,
        "tabulate": tabulate,
        "fold_rescaling": fold_rescaling,
        "spread_dynamic_scales": spread_dynamic_scales,
        # Patterns are matched before fusing, while each elementwise node is a single step.
        "gather_one_hots": gather_one_hots,
        "recognise_norms": recognise_norms,
        "recognise_activations": recognise_activations,
        "recognise_softmax": recognise_softmax,
        "recognise_attention": recognise_attention,
        "share_grouped_heads": share_grouped_heads,
        "fold_padding": fold_padding,
        # This looks for weights that are all -1, 0 or 1, so it runs before any are scaled.
        "choose_algorithms": partial(choose_algorithms, algorithm=settings.algorithm),
        # Folding and fusing need each step to come directly after its layer.
        "lift_above_views": lift_above_views,
        "fold_affine": fold_affine,
        "fuse_chains": fuse_chains,
        # These come after fusing, because they compare or move complete chains of steps.
        "fuse_prologues": fuse_prologues,
        "merge_siblings": merge_siblings,
        "fold_upsampling": fold_upsampling,
        # This comes after fusing, so that values are rounded only between kernels.
        **({"narrow_to_bfloat16": narrow_to_bfloat16} if settings.precision == "bfloat16" else {}),
        "shuffle_channels_last": shuffle_channels_last,
        "pack_halves": partial(pack_halves, target=target),
        # No other pass knows the norm or the second matrix inside a product.
        "fuse_into_packed_products": partial(fuse_into_packed_products, target=target),
        # This comes last, because no other pass can match the layers inside a chain.
        "chain_convolutions": partial(chain_convolutions, target=target),
    }
    yield "written", graph
    for name, run in passes.items():
        graph = run(graph)
        yield name, graph


def optimise(graph: Graph, settings: Settings, target: Target) -> Graph:
    for _, later in stages(graph, settings, target):
        graph = later
    return graph
