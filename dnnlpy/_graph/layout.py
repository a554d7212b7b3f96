"""Gives each value of a graph its place in memory, and adds copies where they are needed.

Each value first gets the order of axes that suits the kernel that writes it. Then, from the
outputs backwards, outputs, concats and reshapes ask their producers to write straight into place.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from .. import _sizes as sizes
from .._problems import conv, pool
from .._problems.append import Append
from .._problems.attention import Attention
from .._problems.chain import ConvChain
from .._problems.concat import Concat
from .._problems.elementwise import Elementwise
from .._problems.gather import Gather
from .._problems.gemm import Brgemm, Matmul
from .._problems.quantized import QuantizedMatmul
from .._problems.result import Result
from .._problems.sample import Sample
from .._problems.tensor import Spec, Tensor, dense, tensor_of
from .._problems.top_k import TopK
from .graph import FAULT, Graph, Node, Value
from .views import Expand, Slice, Transpose, View, Viewed

COPY = Elementwise(Result(None, None), ())
_SPATIAL = (conv.Forward, ConvChain, conv.BackwardData, pool.Forward, pool.Backward)
_ROW_MAJOR = (
    Matmul,
    QuantizedMatmul,
    Brgemm,
    Attention,
    Append,
    Gather,
    TopK,
    conv.BackwardWeights,
)
_DENSE_ROWS = {Matmul: ("src",), Attention: ("src", "keys", "values")}  # inputs that need them
_FEW_CHANNELS = 4  # up to so many, lanes run along the rows of a plain array


class Output(NamedTuple):
    """The memory of a graph's result. Any other memory is named by a value."""

    number: int


class Storage(NamedTuple):
    memory: Hashable
    tensor: Tensor
    offset: int = 0  # in elements

    def viewed(self, view: View) -> "Storage | None":
        found: Viewed | None = view.of_tensor(self.tensor)
        return found and Storage(self.memory, found.tensor, self.offset + found.offset)


class PlacedNode(NamedTuple):
    """An operation on arrays that lie somewhere."""

    operation: Any
    inputs: dict[str, Storage]
    results: dict[str, Storage]


def lay_out(
    graph: Graph,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor | None],
    shared: Mapping[Value, int] | None = None,
) -> tuple[list[PlacedNode], list[Tensor]]:
    """The placed nodes, and each output's geometry.

    An output that is given as None takes the layout that suits the node which writes it. An input
    that is `shared` lies at the start of the output with that number, so it is not copied there.
    """
    nodes = graph.nodes()
    given = {v: Storage(v, t) for v, t in zip(graph.inputs, inputs, strict=True)}
    given |= {v: given[v]._replace(memory=Output(i)) for v, i in (shared or {}).items()}
    given[FAULT] = Storage(FAULT, _plain(FAULT))
    natural = _natural_layouts(nodes, given)
    tensors = [
        tensor or _dense_like(natural.get(value) or _plain(value), value)
        for value, tensor in zip(graph.outputs, outputs, strict=True)
    ]
    exits = [(v, Storage(Output(i), tensors[i])) for i, v in enumerate(graph.outputs)]
    placer = _Placer(given | _homes(graph, nodes, natural, exits))
    for node in nodes:
        placer.place(node)
    for value, storage in exits:
        placer.move(value, storage)
    return placer.placed, tensors


def _natural_layouts(nodes: list[Node], given: Mapping[Value, Storage]) -> dict[Value, Tensor]:
    natural = {value: storage.tensor for value, storage in given.items()}
    for node in nodes:
        known = (value for value in node.inputs.values() if value not in natural)
        natural |= {v: _plain(v) for v in known if v.table or isinstance(node.operation, View)}
        sources = [natural[value] for value in node.inputs.values() if value in natural]
        for value in map(node.result, node.results):
            if isinstance(node.operation, View):
                found = node.operation.of_tensor(sources[0])
                natural[value] = found.tensor if found else _plain(value)
            elif isinstance(node.operation, Sample):
                natural[value] = _sampled_layout(value, natural.get(value["src"]))
            else:
                natural[value] = _natural_layout(node.operation, value, sources)
    return natural


def _natural_layout(operation: Any, value: Value, sources: list[Tensor]) -> Tensor:
    if isinstance(operation, _SPATIAL) and value.shape[1] > _FEW_CHANNELS:
        return _channels_last(value)
    alike = [source for source in sources if len(source.shape) == value.rank]
    if isinstance(operation, _ROW_MAJOR) or not alike:
        return _plain(value)
    return _dense_like(max(alike, key=_typical_span), value)


def _sampled_layout(value: Value, src: Tensor | None) -> Tensor:
    """Whole pixels are the quickest to read, but a plain source must first be copied for that."""
    is_read_often = sizes.typical(value.size) > 2 * sizes.typical(value["src"].size)
    pays = is_read_often or value.operation.pooling or (src and _has_dense_channels(src))
    return _channels_last(value) if pays and value.shape[1] > _FEW_CHANNELS else _plain(value)


def _has_dense_channels(tensor: Tensor) -> bool:
    return tensor.shape[1] > _FEW_CHANNELS and tensor.strides[1] == 1


def _typical_span(tensor: Tensor) -> int:
    low, high = sizes.typical(tensor).span
    return high - low


def _homes(
    graph: Graph,
    nodes: list[Node],
    natural: Mapping[Value, Tensor],
    exits: list[tuple[Value, Storage]],
) -> dict[Value, Storage]:
    """Where each value that a kernel or a concat makes is written."""
    uses, wanted, homes = graph.uses(nodes), dict(reversed(exits)), {}
    for node in reversed(nodes):
        if isinstance(view := node.operation, View):
            value, src = node.result(), node.inputs["src"]
            if view.of_tensor(natural[src]) is None:
                wanted.setdefault(value, _fresh(value, _plain(value)))
            inverse = view.inverse(src.shape)
            if value in wanted and inverse and (storage := wanted[value].viewed(inverse)):
                wanted.setdefault(src, storage)
            continue
        for value in map(node.result, node.results):
            home = wanted.get(value)
            if not (home and _writes_well(node, home.tensor, natural[value], uses[value])):
                home = _fresh(value, natural[value])
            homes[value] = home
        if _is_free_concat(node):
            for part, storage in _parts(node, homes[node.result()]):
                wanted.setdefault(part, storage)
    return homes


def _writes_well(node: Node, wanted: Tensor, natural: Tensor, readers: int) -> bool:
    """A result in an unusual layout saves a copy, but would slow its other readers."""
    axis, operation = _dense_axis(wanted), node.operation
    if wanted.size <= 1 or axis == _dense_axis(natural):
        return True
    if readers > 1 or axis is None:
        return False
    if isinstance(operation, conv.Forward):
        return operation.groups == 1 and axis == len(wanted.shape) - 1
    if isinstance(operation, conv.BackwardWeights):
        return axis == 1  # channels-last
    return isinstance(operation, Elementwise | Concat)


class _Placer:
    """Goes through the nodes in order, and lists the operations and copies that run them."""

    def __init__(self, homes: dict[Value, Storage]) -> None:
        self._storages = homes
        self.placed: list[PlacedNode] = []

    def place(self, node: Node) -> None:
        if isinstance(node.operation, View):
            src = node.inputs["src"]
            found = self._storage(src).viewed(node.operation)
            found = found or self._plain_copy(src).viewed(node.operation)
            assert found is not None
            self._storages[node.result()] = found
        elif _is_free_concat(node):
            for part, storage in _parts(node, self._storages[node.result()]):
                self.move(part, storage)
        else:
            inputs = {name: self._input(node, name) for name in node.inputs}
            results = {name: self._storages[node.result(name)] for name in node.results}
            if isinstance(node.operation, Append):
                past = node.inputs["src"]
                inputs["src"] = self.move(past, _part_of(results["dst"], past, (0,) * past.rank))
            self.placed.append(PlacedNode(node.operation, inputs, results))

    def move(self, value: Value, to: Storage) -> Storage:
        """Copies the value there, unless it has been written there."""
        if (present := self._storage(value)) != to:
            self.placed.append(PlacedNode(COPY, {"src": present}, {"dst": to}))
        return to

    def _input(self, node: Node, name: str) -> Storage:
        value = node.inputs[name]
        if name == "weights" and value.is_constant and value.rank > 2:
            return Storage(value, _plain(value))  # packing takes a batch of matrices to be dense
        storage = self._storage(value)
        if isinstance(node.operation, Sample) and name == "src":
            wanted = self._storages[node.result()].tensor
            if _has_dense_channels(wanted) and not _has_dense_channels(storage.tensor):
                return self.move(value, _fresh(value, _channels_last(value)))
        needs_rows = name in _DENSE_ROWS.get(type(node.operation), ()) and value.rank > 1
        if needs_rows and abs(storage.tensor.strides[-1]) > 1:
            return self._plain_copy(value)
        return storage

    def _plain_copy(self, value: Value) -> Storage:
        return self.move(value, _fresh(value, _plain(value)))

    def _storage(self, value: Value) -> Storage:
        if not (value.is_constant or value.table):
            return self._storages[value]
        # A constant is kept dense, but need not be broadcast or transposed for that.
        view = value.operation
        if isinstance(view, Expand) or (isinstance(view, Transpose) and value.rank == 2):
            found = self._storage(value["src"]).viewed(view)
            assert found is not None
            return found
        return Storage(value, _plain(value))


def _is_free_concat(node: Node) -> bool:
    if not isinstance(node.operation, Concat) or node.operation.post_ops:
        return False
    return all(part.dtype == node.result().dtype for part in node.inputs.values())


def _parts(concat: Node, whole: Storage) -> Iterator[tuple[Value, Storage]]:
    axis, starts = concat.operation.axis, [0] * len(whole.tensor.shape)
    for part in concat.inputs.values():
        yield part, _part_of(whole, part, tuple(starts))
        starts[axis] += part.shape[axis]


def _part_of(whole: Storage, part: Value, starts: tuple[int, ...]) -> Storage:
    storage = whole.viewed(Slice(part.shape, starts, (1,) * part.rank))
    assert storage is not None
    return storage


def _fresh(value: Value, tensor: Tensor) -> Storage:
    """New memory of the same size. It is identified by a new `Value`."""
    return Storage(Value(value.shape, value.dtype), tensor)


def _plain(value: Value) -> Tensor:
    return dense(Spec(value.shape, value.dtype))


def _channels_last(value: Value) -> Tensor:
    return dense(Spec(value.shape, value.dtype, "channels_last"))


def _dense_axis(tensor: Tensor) -> int | None:
    return tensor.strides.index(1) if 1 in tensor.strides else None


def _dense_like(other: Tensor, value: Value) -> Tensor:
    """With its axes in the other's order in memory. An axis with no stride there stays in place."""
    moving = [axis for axis, stride in enumerate(other.strides) if stride]
    ordered = iter(sorted(moving, key=lambda axis: -abs(sizes.typical(other.strides[axis]))))
    order = [next(ordered) if axis in moving else axis for axis in range(value.rank)]
    strides, step = [0] * value.rank, 1
    for axis in reversed(order):
        strides[axis] = step
        step *= max(value.shape[axis], 1)
    return tensor_of(value.shape, tuple(strides), value.dtype)
