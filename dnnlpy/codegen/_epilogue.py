"""The one epilogue that ends every forward kernel: scales, bias, post-ops, conversion, store."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from .. import _sizes as sizes
from .._problems.epilogue import PER_CHANNEL, PREVIOUS, Epilogue
from .._problems.tensor import Tensor
from .._problems.types import BF16, BOOL, BYTES, U8
from ..ir import _dsl as ir
from ._formulas import evaluate, formula_name, look_up
from ._instructions import LOOK_UP_BYTES, ROUND_TO_BF16, ROUND_TO_BYTES
from ._plan import Tensors, numbered, strides_of
from ._target import Target
from ._types import SCALARS

_LIGHT = (
    "add", "sub", "mul", "relu", "leaky_relu", "clip", "sum", "take", "fma", "linear", "add_scaled",
    "round_u8", "lookup",
)  # fmt: skip
_TABLE_WORDS = 64
_DST_SCALE, _INVERSE_SCALE = "dst_scale", "1/dst_scale"
_MODERATE = 2.0**60
_UNSIGNED = {1: ir.Scalar.U8, 2: ir.Scalar.U16, 4: ir.Scalar.U32}


class Access(NamedTuple):
    """What a kernel assumes of a tensor: its type, and the strides that are 0 or 1."""

    name: str
    scalar: ir.Scalar
    strides: tuple[int | None, ...]  # None is a kernel argument

    @classmethod
    def of(cls, name: str, tensor: Tensor, lane_axis: int) -> "Access":
        """Compiles in the stride between lanes, if it is 0 or 1."""
        strides: list[int | None] = [None for _ in tensor.shape]
        step = tensor.strides[lane_axis] if tensor.shape[lane_axis] > 1 else 1
        strides[lane_axis] = step if step in (0, 1) else None
        return cls(name, SCALARS[tensor.dtype], tuple(strides))

    @classmethod
    def of_operand(cls, name: str, tensor: Tensor, lane_axis: int) -> "Access":
        """Also compiles in the zeros of an operand that no other axis changes, such as a bias."""
        access = cls.of(name, tensor, lane_axis)
        others = [axis for axis in range(len(tensor.shape)) if axis != lane_axis]
        if name == PREVIOUS or any(tensor.strides[axis] for axis in others):
            return access
        # In a result of one row, a residual looks like a bias. It keeps the kernel of many rows.
        is_one_row = all(sizes.are_same(tensor.shape[axis], 1) for axis in others)
        if is_one_row and access.strides[lane_axis] != 0 and name not in PER_CHANNEL:
            return access
        strides = (0 if axis in others else s for axis, s in enumerate(access.strides))
        return access._replace(strides=tuple(strides))

    @classmethod
    def general(cls, name: str, tensor: Tensor) -> "Access":
        """Every stride is an argument, so that one kernel serves every layout."""
        return cls(name, SCALARS[tensor.dtype], (None,) * len(tensor.shape))

    def bind(self, k: ir.Builder) -> tuple[ir.Buffer, list[ir.Expr]]:
        passed = strides_of(k, self.name, len(self.strides))
        strides = [
            argument if known is None else ir.Const(known, argument.type)
            for known, argument in zip(self.strides, passed, strict=True)
        ]
        return k.buffer(self.name, self.scalar), strides


class Fusion(NamedTuple):
    """The part of an epilogue that is compiled in. Its `alpha`s and `beta`s are arguments."""

    steps: tuple[tuple[str, tuple[str, ...]], ...]  # each one's formula and operands
    math: ir.Scalar
    tensors: tuple[Access, ...]  # "dst", if there is one, and the operands
    lane_axis: int
    conversion: Literal["round", "flush", "pack", "wrap", "bool"] = "round"
    held: tuple[tuple[str, ir.Expr], ...] = ()  # inside a kernel, the operands that it has loaded

    @classmethod
    def of(cls, epilogue: Epilogue, tensors: Tensors, lane_axis: int) -> "Fusion":
        """A chain that is only applied, and not stored, needs no "dst" among the tensors."""
        accesses = [Access.of("dst", tensors["dst"], lane_axis)] if "dst" in tensors else []
        accesses += (Access.of_operand(n, tensors[n], lane_axis) for n in epilogue.operands)
        return cls(
            tuple((formula_name(step), step.operands) for step in epilogue.steps),
            SCALARS[epilogue.math_type],
            tuple(accesses),
            lane_axis,
            "bool" if epilogue.dst_type == BOOL else "wrap" if epilogue.wraps else "round",
        )

    @classmethod
    def general(cls, epilogue: Epilogue, tensors: Tensors) -> "Fusion":
        """As `Access.general`. The lanes lie along the last axis."""
        fusion = cls.of(epilogue, tensors, len(tensors["dst"].shape) - 1)
        accesses = (Access.general(name, tensors[name]) for name, _, _ in fusion.tensors)
        return fusion._replace(tensors=tuple(accesses))

    def after_products(self, tensors: Tensors, target: Target) -> "Fusion":
        """Products of bfloat16 are rounded by the CPU's own instruction, where it has one.

        That takes subnormals for zero, as its products do. On AVX2, unsigned bytes are packed from
        two vectors at a time.
        """
        in_halves = tensors["src"].dtype == tensors["dst"].dtype == BF16
        if in_halves and "bf16" in target.features and self.math is ir.Scalar.F32:
            return self._replace(conversion="flush")
        in_bytes = tensors["src"].dtype in BYTES and tensors["dst"].dtype == U8
        can_pack = "small_bytes" in target.features and not target.emulated
        is_dense = self.tensors[0].strides[self.lane_axis] == 1
        if in_bytes and can_pack and is_dense and self.math is ir.Scalar.F32:
            return self._replace(conversion="pack")
        return self

    def holding_scalars(self, k: ir.Builder, lanes: int) -> "Fusion":
        """Loads the operands of one element now. The compiler would do so after every store.

        It also inverts the scale of a result of bytes, since 16 lanes are slow to divide.
        """
        held = {}
        for access in self.tensors[1:]:
            if all(stride == 0 for stride in access.strides):
                value = self._widened(ir.load(access.bind(k)[0], 0))
                held[access.name] = k.let(access.name, ir.broadcast(value, lanes))
        is_bytes = self.tensors[0].scalar in (ir.Scalar.U8, ir.Scalar.S8)
        if _DST_SCALE in held and self.math is ir.Scalar.F32 and is_bytes and lanes == 16:
            held[_INVERSE_SCALE] = k.let("inverse_scale", 1 / held[_DST_SCALE])
        return self._replace(held=tuple(held.items()))

    def offsets(self, k: ir.Builder, position: Sequence[ir.Value]) -> dict[str, ir.Expr]:
        """Where an element of the result, given by all its coordinates, lies in each tensor."""
        return {access.name: ir.dot(position, access.bind(k)[1]) for access in self.tensors}

    @property
    def is_light(self) -> bool:
        """Whether it takes only a few instructions a vector, so that unrolling it is cheap."""
        dense = all(access.strides[self.lane_axis] is not None for access in self.tensors)
        cheap = all(formula in _LIGHT for formula, _ in self.steps)
        return dense and cheap and len(self.steps) <= 4 and self.math.size == 4

    @property
    def along_rows(self) -> bool:
        """Whether a convolution's lanes are pixels, and not channels."""
        return self.lane_axis > 1

    @property
    def varying(self) -> list[str]:
        """The tensors whose offset depends on more than the lane axis."""
        return [
            access.name
            for access in self.tensors
            if any(s != 0 for axis, s in enumerate(access.strides) if axis != self.lane_axis)
        ]

    def along_lanes(
        self, k: ir.Builder, offsets: Mapping[str, ir.Expr], distance: ir.Value
    ) -> dict[str, ir.Expr]:
        """Those offsets, moved along the lane axis. Any that is left out counts as 0."""
        return {
            access.name: offsets.get(access.name, 0) + distance * access.bind(k)[1][self.lane_axis]
            for access in self.tensors
        }

    def store(
        self,
        k: ir.Builder,
        value: ir.Expr,
        offsets: Mapping[str, ir.Expr],
        mask: ir.Expr = ir.TRUE,
        spacing: ir.Value = 1,
    ) -> None:
        """Finishes sums whose lanes lie `spacing` apart along the lane axis, and stores them."""
        result = self.converted(self.apply(k, value, offsets, mask, spacing))
        dst, strides = self.tensors[0].bind(k)
        k.store(dst, offsets["dst"], result, strides[self.lane_axis] * spacing, mask)

    def store_adjacent(
        self,
        k: ir.Builder,
        values: Sequence[ir.Expr],
        offsets: Mapping[str, ir.Expr],
        masks: Sequence[ir.Expr],
    ) -> None:
        """As `store`, for vectors that follow each other along the lane axis."""
        lanes = values[0].type.lanes
        places = [self.along_lanes(k, offsets, i * lanes) for i in range(len(values))]
        packs = self.conversion == "pack" and all(mask == ir.TRUE for mask in masks)
        paired = len(values) // 2 * 2 if packs else 0
        ends_in_table = self.steps[-1:] == (("lookup", ()),)  # which is then read for both at once
        rounding = self._replace(steps=self.steps[:-1]) if ends_in_table else self
        for i in range(0, paired, 2):
            both = [rounding.apply(k, values[j], places[j]) for j in (i, i + 1)]
            packed = ir.call(ROUND_TO_BYTES, *both, returns=ir.Type(ir.Scalar.U8, 2 * lanes))
            if ends_in_table:
                packed = ir.call(LOOK_UP_BYTES, packed, *_table(k, len(rounding.steps)))
            k.store(self.tensors[0].bind(k)[0], places[i]["dst"], packed)
        for i in range(paired, len(values)):
            self.store(k, values[i], places[i], masks[i])

    def apply(
        self,
        k: ir.Builder,
        value: ir.Expr,
        offsets: Mapping[str, ir.Expr],
        mask: ir.Expr = ir.TRUE,
        spacing: ir.Value = 1,
    ) -> ir.Expr:
        """As `store`, but it returns the value after the last step, in the math type."""
        lanes = value.type.lanes
        accesses = {access.name: access for access in self.tensors}

        def load(name: str) -> ir.Expr:
            buffer, strides = accesses[name].bind(k)
            if all(stride == 0 for stride in accesses[name].strides):
                return ir.broadcast(ir.load(buffer, 0), lanes)
            if accesses[name].strides[self.lane_axis] == 0:
                live = mask if mask.type.lanes == 1 else ir.unequal(ir.to_bits(mask), 0)
                return ir.broadcast(ir.load(buffer, offsets[name], mask=live), lanes)
            return ir.load(buffer, offsets[name], lanes, strides[self.lane_axis] * spacing, mask)

        return self.run(k, value, load)

    def run(self, k: ir.Builder, value: ir.Expr, load: Callable[[str], ir.Expr]) -> ir.Expr:
        """The steps alone, for a kernel that has its own way to `load` an operand by its name."""
        known = dict(self.held)
        x = self._widened(value)
        for i, (formula, names) in enumerate(self.steps):
            if formula == "lookup":  # with no name for `x`, which would hide that it is bytes
                known[f"@{i}"] = x
                x = look_up(x, _table(k, i))
                continue
            x = known[f"@{i}"] = k.let("x", x)
            for name in names:
                if name not in known:
                    known[name] = k.let(name, self._widened(load(name)))
            if (formula, names) == ("div", (_DST_SCALE,)) and _INVERSE_SCALE in known:
                x = _quotient(k, x, known[_DST_SCALE], known[_INVERSE_SCALE])
                continue
            parameter = functools.partial(_parameter, k, self.math, i)
            x = evaluate(formula, x, [known[name] for name in names], parameter)
        return x

    def converted(self, x: ir.Expr) -> ir.Expr:
        """A value of the math type in the type of "dst"."""
        scalar, lanes = self.tensors[0].scalar, x.type.lanes
        if self.conversion == "bool":
            return ir.cast(ir.unequal(x, 0), scalar)
        if self.conversion == "flush":
            return ir.call(ROUND_TO_BF16, x, returns=ir.Type(scalar, lanes))
        if self.conversion == "wrap" and scalar.is_integer and scalar.size in _UNSIGNED:
            unsigned = _UNSIGNED[scalar.size]
            return ir.bitcast(ir.cast(x & unsigned.limits[1], unsigned), ir.Type(scalar, lanes))
        if self.conversion == "wrap" and scalar.is_integer and x.type.scalar.size == 8:
            return ir.bitcast(x, ir.Type(scalar, lanes))
        return ir.cast(x, scalar)

    def _widened(self, value: ir.Expr) -> ir.Expr:
        if value.type.scalar.is_float and not self.math.is_float:
            exact = value if value.type.scalar.size >= 4 else ir.cast(value, ir.Scalar.F32)
            value = ir.call("trunc", exact)
        return ir.cast(value, self.math)


def _quotient(k: ir.Builder, x: ir.Expr, scale: ir.Expr, inverse: ir.Expr) -> ir.Expr:
    """`x / scale`, with the same bits wherever those could change a byte.

    One correction by the exact remainder rounds it rightly, unless something overflows or
    underflows (Markstein). So a scale of extreme size takes the real division.
    """
    size = ir.call("fabs", ir.shuffle(scale, 0))
    quotient = k.mutable("quotient", x * inverse)
    with k.when(k.let("is_moderate", (size > 1 / _MODERATE) & (size < _MODERATE))):
        corrected = ir.fma(ir.fma(-quotient, scale, x), inverse, quotient)
        k.assign(quotient, ir.select(ir.call("fabs", quotient) < _MODERATE, corrected, quotient))
    with k.otherwise():
        k.assign(quotient, x / scale)
    return quotient


def _table(k: ir.Builder, step: int) -> list[ir.Expr]:
    """That of a step "lookup", as four vectors of words."""
    words = [k.argument(f"table{step}_{word}", ir.Scalar.U32) for word in range(_TABLE_WORDS)]
    return [ir.vector(*words[first : first + 16]) for first in range(0, _TABLE_WORDS, 16)]


def _parameter(k: ir.Builder, scalar: ir.Scalar, step: int, name: str) -> ir.Expr:
    return k.argument(f"{name}{step}", scalar)


def parameter_values(epilogue: Epilogue) -> dict[str, float]:
    """The arguments `alpha0`, `beta0` and so on, as the math type holds them, and tables' words."""
    scalar = SCALARS[epilogue.math_type]

    def held(value: float) -> float:
        if scalar.is_float:
            return float(epilogue.math_type.type(value))
        return int(min(max(value, scalar.limits[0]), scalar.limits[1]))

    values: dict[str, int | float] = {}
    with np.errstate(over="ignore"):  # past float32's range, a parameter is infinite
        for i, step in enumerate(epilogue.steps):
            values |= {f"alpha{i}": held(step.alpha), f"beta{i}": held(step.beta)}
            values |= numbered(f"table{i}_", np.frombuffer(step.table, "<u4").tolist())
    return values
