"""What a file says of a graph's inputs and outputs."""

from onnx import TypeProto, ValueInfoProto

from ..._model.source import OptionalPort, OptionalSequencePort, Port, SequencePort
from ..._problems.errors import UnsupportedError
from ..._problems.types import DType
from .element_types import element_type

# By the containers around the tensor, from the outermost.
_PORTS: dict[tuple[str, ...], type[Port]] = {
    (): Port,
    ("sequence",): SequencePort,
    ("optional",): OptionalPort,
    ("optional", "sequence"): OptionalSequencePort,
}


def port_of(info: ValueInfoProto, inferred: DType | None = None) -> Port:
    """The type that follows from the nodes wins over one that the file states."""
    if not info.name:
        raise ValueError("an input or an output of the model has no name")
    stated, containers = info.type, []
    while (kind := stated.WhichOneof("value")) in ("sequence_type", "optional_type"):
        stated = getattr(stated, kind).elem_type
        containers.append(kind.removesuffix("_type"))
    if kind not in (None, "tensor_type"):
        raise UnsupportedError(f"an input or output of {kind.replace('_', ' ')}")
    if tuple(containers) not in _PORTS:
        raise UnsupportedError(f"an input or output that is a {' of a '.join(containers)}")
    tensor = stated.tensor_type
    dtype = element_type(tensor.elem_type) if tensor.elem_type else None
    return _PORTS[tuple(containers)](_shape_of(tensor), inferred or dtype)


def _shape_of(tensor: TypeProto.Tensor) -> tuple[int | str | None, ...] | None:
    if not tensor.HasField("shape"):
        return None
    # Some exporters write -1 or "?" for a free size that has no name.
    return tuple(
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else (dim.dim_param if dim.dim_param not in ("", "?") else None)
        for dim in tensor.shape.dim
    )
