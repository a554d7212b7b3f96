"""PyTorch's own sample inputs (OpInfo) for each lowered operator, forward and backward.

The samples run in eager mode. Each ATen operator that they come to is also lowered on its own.
"""

import operator
import random
import warnings

import pytest
import torch
from tolerances import BF16_MODEL, F16_ROUNDING, F32_MODEL, F64_MODEL
from torch.fx import Graph
from torch.fx.node import map_aggregate
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from dnnlpy._graph.settings import Settings
from dnnlpy._interop.torch_backend.operators import OPERATORS
from dnnlpy._interop.torch_backend.piece import Outline, Piece
from dnnlpy._interop.torch_backend.writer import Lowering
from dnnlpy._runtime import discovery

pytestmark = pytest.mark.filterwarnings("ignore")

# OpInfo's names for what reaches the table under another name.
FUNCTIONAL = """
    adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d avg_pool1d
    avg_pool2d avg_pool3d batch_norm binary_cross_entropy_with_logits conv1d conv2d conv3d
    conv_transpose1d conv_transpose2d conv_transpose3d cross_entropy group_norm instance_norm
    layer_norm linear max_pool1d max_pool2d max_pool3d nll_loss pad prelu relu6
    scaled_dot_product_attention selu"""
OTHERS = """
    __getitem__ __rpow__ __rsub__ as_strided contiguous empty_strided float log_softmax long matmul
    softmax to unsafe_chunk linalg.vector_norm _softmax_backward_data"""
# Their elements are not defined, or they are thousands of samples that `max_pool2d` has too.
LEFT_OUT = ("empty", "new_empty", "max_pool2d_with_indices_backward")
# These use the table's operators as a compiled graph would, so its own tests cover them.
ONLY_IN_GRAPHS = (
    "empty", "upsample", "interpolate", "convert_element_type", "copy", "fill", "zero.", "detach",
    "_native_batch_norm_legit", "_unsafe_index", "dropout", "_multi_head", "_encoder_layer",
    "_weight_norm", "as_strided", "dnnlpy.",
)  # fmt: skip
OTHER_TYPES = (torch.float64, torch.bfloat16, torch.int64, torch.uint8, torch.bool)
TOLERANCES = {
    torch.float64: F64_MODEL,
    torch.float32: F32_MODEL / 2,
    torch.bfloat16: 1.5 * BF16_MODEL,
    torch.float16: 2 * F16_ROUNDING,
}


def op_infos():
    with warnings.catch_warnings(action="ignore"):
        from torch.testing._internal.common_methods_invocations import op_db
    names = {name.split(".")[1] for name in OPERATORS} | {*FUNCTIONAL.split(), *OTHERS.split()}
    return [
        info
        for info in op_db
        if info.name.removeprefix("nn.functional.") in names and not info.name.startswith(LEFT_OUT)
    ]


class Recorder(TorchDispatchMode):
    """Notes each call of an operator that is in the table, with its results."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
        if str(function) not in OPERATORS or "empty" in str(function):
            return function(*args, **(kwargs or {}))
        given = map_aggregate((args, kwargs or {}), snapshot)
        results = function(*args, **(kwargs or {}))
        self.calls.append((function, *given, map_aggregate(results, snapshot)))
        return results


def snapshot(x):
    """A copy with the same strides, since the sample may go on to write in place."""
    if not isinstance(x, torch.Tensor) or x.layout != torch.strided or x._is_zerotensor():
        return x
    storage = x.untyped_storage().clone()
    return torch.empty(0, dtype=x.dtype).set_(storage, x.storage_offset(), x.shape, x.stride())


def tracked(tree):
    return [x for x in tree_leaves(tree) if getattr(x, "requires_grad", False)]


def calls_of(info, dtype, count):
    """The operators of all samples or of `count` of them, and those of their gradients."""
    tracks = dtype in (torch.float32, torch.float64) and info.supports_autograd
    samples = list(info.sample_inputs("cpu", dtype, requires_grad=tracks))
    for sample in samples if count is None else random.Random(0).choices(samples, k=count):
        leaves = tracked((sample.input, sample.args, sample.kwargs))
        with Recorder() as recorder:
            if results := tracked(info.op(sample.input, *sample.args, **sample.kwargs)):
                grads = [torch.randn(y.shape, dtype=y.dtype) for y in results]
                torch.autograd.grad(results, leaves, grads, allow_unused=True)
        yield from recorder.calls


def lowered(call, device):
    """Our results, or None if the call is left to PyTorch."""
    function, args, kwargs, expected = call
    graph, inputs = Graph(), []

    def placeholder(x):
        if not isinstance(x, torch.Tensor):
            return x
        inputs.append(x)
        return traced(graph.placeholder(f"x{len(inputs)}"), x)

    def traced(node, value):
        node.meta["val"] = value
        return node

    node = traced(
        graph.call_function(function, *map_aggregate((args, kwargs), placeholder)), expected
    )
    results = [node]
    if not isinstance(expected, torch.Tensor):
        picked = [(i, y) for i, y in enumerate(expected) if is_defined(function, i, y)]
        results = [traced(graph.call_function(operator.getitem, (node, i)), y) for i, y in picked]
    if not Lowering(graph).takes(node):
        return None
    nodes = list(dict.fromkeys([node, *results]))
    outline = Outline(
        nodes, [], graph.find_nodes(op="placeholder"), [], dict.fromkeys(results, False)
    )
    return Piece(outline, device, Settings()).run((), tuple(inputs), ()), [
        y.meta["val"] for y in results
    ]


def is_defined(function, i, result):
    return result is not None and not ("adaptive_max" in str(function) and i == 1)


def in_float64(call):
    """A call's results, computed in float64 and rounded to their own types."""
    args = [x.double() if isinstance(x, torch.Tensor) else x for x in call[1]]
    pairs = zip(call[0](*args), call[3], strict=True)
    return [exact.to(own.dtype) for exact, own in pairs if own is not None]


def disagreement(call, device):
    """A description of the call if our result differs, False if it agrees, None if it is kept."""
    if (pair := lowered(call, device)) is None:
        return None
    tensors = [x for x in tree_leaves(call[1:]) if isinstance(x, torch.Tensor)]
    tolerance = max(TOLERANCES.get(x.dtype, 0) for x in tensors)
    if call[0] is torch.ops.aten.native_layer_norm_backward.default:
        pair = pair[0], in_float64(call)  # on rows of one element, PyTorch's is rounding noise
    for ours, theirs in zip(*pair, strict=True):
        size = theirs.double().nan_to_num(0, 0, 0).abs().max().item() if theirs.numel() else 0
        bounds = {"rtol": 0, "atol": tolerance * max(size, 1) * theirs.is_floating_point()}
        try:
            torch.testing.assert_close(ours, theirs, equal_nan=True, **bounds)
        except AssertionError as error:
            shown = map_aggregate(call[1:3], lambda x: getattr(x, "shape", x))
            return f"{call[0]}{shown} {tensors[0].dtype}: {' '.join(str(error).split())}"
    return False


@pytest.fixture(scope="module")
def calls():
    """Those of every float32 sample, and of a seeded few samples in each other type."""
    torch.manual_seed(0)
    counts = {torch.float32: None} | dict.fromkeys(OTHER_TYPES, 3)
    with torch.enable_grad():
        found = {
            signature(call): call
            for info in op_infos()
            for dtype, count in counts.items()
            if dtype in info.supported_dtypes("cpu")
            for call in calls_of(info, dtype, count)
        }
    return random.Random(0).sample(list(found.values()), len(found)) + calls_with_numbers()


def calls_with_numbers():
    """OpInfo passes tensors where these overloads take a number."""
    aten, whole = torch.ops.aten, torch.arange(-4, 5)
    with Recorder() as recorder:
        for name in ("bitwise_and", "bitwise_or", "bitwise_xor"):
            getattr(aten, name).Scalar(whole, 6)
        for x in (whole, whole / 3):
            for name in ("fmod", "remainder", "gt", "le", "lt", "rsub"):
                getattr(aten, name).Scalar(x, -3)
            aten.div.Scalar_mode(x, -3, rounding_mode="floor")
            aten.pow.Scalar(2.5, x)
            x.clamp(-1, 0.5).clamp_max(0).unsafe_split_with_sizes([4, 5])
        image = torch.randn(2, 3, 17, 17)  # OpInfo has these under names of their own
        for mode in ("bilinear", "bicubic"):
            for target in ({"size": (5, 20)}, {"scale_factor": (0.4, 1.01)}):
                torch.nn.functional.interpolate(image, mode=mode, antialias=True, **target)
    return recorder.calls


def signature(call):
    """Equal for calls that differ only in their tensors' elements."""

    def geometry(x):
        return (x.shape, x.stride(), x.dtype) if isinstance(x, torch.Tensor) else x

    return repr(map_aggregate(call[:3], geometry))


def test_all_samples_on_the_reference(calls):
    outcomes = [(str(call[0]), disagreement(call, None)) for call in calls]
    assert not [text for _, text in outcomes if text]
    untested = OPERATORS.keys() - {name for name, outcome in outcomes if outcome is False}
    assert not sorted(name for name in untested if not any(k in name for k in ONLY_IN_GRAPHS))


@pytest.mark.parametrize("count", [30, pytest.param(None, marks=pytest.mark.slow)])
def test_samples_on_the_device(calls, device, count):
    place = discovery.resolve(device)
    assert not list(filter(None, (disagreement(call, place) for call in calls[:count])))
