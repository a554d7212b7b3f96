"""Many GPUs have no float64. Exact integer results do without it if they can; the rest refuse."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..._problems.epilogue import Epilogue
from ..._problems.errors import NoFloat64Error
from ..._problems.problem import Conv, Gemm, Problem
from ..._problems.types import BOOL, BYTES, F32, F64, FLOATS, S32, S64
from ...ir import _dsl as ir
from .._epilogue import Fusion
from .._plan import Tensors
from .._target import Target

_F32 = ir.Scalar.F32
_S64 = ir.Scalar.S64
_SATURATING = 2.0**40


def require_no_float64(problem: Problem, tensors: Tensors) -> None:
    for name, tensor in tensors.items():
        if tensor.dtype == F64:
            raise NoFloat64Error(
                f"{name} is float64, which this device lacks; use float32, or device='cpu'"
            )
    if isinstance(problem, Conv | Gemm) and problem.sum_type == F64:
        raise NoFloat64Error(
            "these integers are summed in float64, which this device lacks; convert them to "
            "float32, or use device='cpu'"
        )


def fusion_of(epilogue: Epilogue, tensors: Tensors, lane_axis: int, target: Target) -> "Ending":
    """The epilogue, in a form that needs no float64 if it has one."""
    if epilogue.math_type != F64:
        return Fusion.of(epilogue, tensors, lane_axis)
    src = tensors["src"].dtype
    in_integers = epilogue._replace(math_type=S64)
    is_rounded = epilogue.dst_type not in (*FLOATS, BOOL) and not epilogue.steps
    if src not in FLOATS and is_rounded and "weights" not in tensors:
        return Fusion.of(in_integers, tensors, lane_axis)  # an average, which is rounded exactly
    multiplies_bytes = src in BYTES and "weights" in tensors and tensors["weights"].dtype in BYTES
    if multiplies_bytes and epilogue.dst_type == S32:
        floats = [tensors[n].dtype for n in epilogue.operands if tensors[n].dtype in FLOATS]
        only_adds = all(step.op == "add" for step in epilogue.steps)
        if only_adds and len(floats) == 1 and F64 not in floats:
            return RoundedBias(Fusion.of(in_integers, tensors, lane_axis))
    elif src.itemsize <= 2 and src not in FLOATS and not target.fp64:
        # A large average, whose result float32 can hold.
        return Fusion.of(epilogue._replace(math_type=F32), tensors, lane_axis)
    if not target.fp64:
        raise NoFloat64Error(
            "int32 data is scaled here, which takes float64 to be exact, and this device lacks "
            "it; use float32, or device='cpu'"
        )
    return Fusion.of(epilogue, tensors, lane_axis)


@dataclass(frozen=True)
class RoundedBias:
    """An epilogue that adds integers and one float to an integer sum, and rounds exactly."""

    fusion: Fusion

    @property
    def math(self) -> ir.Scalar:
        return self.fusion.math

    def offsets(self, k: ir.Builder, position: Sequence[ir.Value]) -> dict[str, ir.Expr]:
        return self.fusion.offsets(k, position)

    def store(
        self, k: ir.Builder, value: ir.Expr, offsets: Mapping[str, ir.Expr], mask: ir.Expr = ir.TRUE
    ) -> None:
        total = ir.cast(value, _S64)
        for access in self.fusion.tensors[1:]:
            buffer, strides = access.bind(k)
            stride = strides[self.fusion.lane_axis]
            operand = ir.load(buffer, offsets[access.name], value.type.lanes, stride, mask)
            if access.scalar.is_float:
                bias = k.let("bias", ir.cast(operand, _F32))
            else:
                total = total + ir.cast(operand, _S64)
        total = k.let("total", total)
        near = k.let("near", ir.call("rint", bias))
        # `rint` takes a tie to the even side. Added to an odd total, the other side is even.
        flips = ir.equal(ir.call("fabs", bias - near), 0.5) & ir.unequal(total % 2, 0)
        limit = ir.Const(_SATURATING, bias.type)
        near = ir.call("clamp", ir.select(flips, 2 * bias - near, near), -limit, limit)
        total = ir.select(ir.unequal(bias, bias), 0, total + ir.cast(near, _S64))
        self.fusion._replace(steps=()).store(k, k.let("total", total), offsets, mask)


Ending = Fusion | RoundedBias
