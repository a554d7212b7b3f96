"""DequantizePacked: the block formats of GGUF files.

A decoder gets the bytes as (blocks, bytes in a block), and gives float32 (blocks, elements).
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import ml_dtypes
import numpy as np

from ...._graph import ops
from ...._graph.graph import Value, constant
from ...._problems.errors import UnsupportedError
from ...._problems.types import F16, F32, FLOATS, S8, S32, U8, U16, U32, DType
from ..nodes import OnnxNode
from ..table import Array, operator

_NONLINEAR = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])
_BYTES = np.arange(256, dtype=U8)
# The 4-bit floats are doubled and their scales halved, so that the largest scale is finite.
_FLOAT4 = 2 * _BYTES[:16].view(ml_dtypes.float4_e2m1fn).astype(F32) + 0  # it has no -0
_POWER_SCALES = 2.0 ** np.arange(-128, 128)
_FLOAT8_SCALES = np.nan_to_num((_BYTES % 128).view(ml_dtypes.float8_e4m3fn).astype(F32), nan=0) / 2
_FLOAT8_SCALES[255] = 240  # only the code 127 stands for 0


def _bytes(blocks: Value, start: int, count: int) -> Value:
    return ops.cut(blocks, 1, slice(start, start + count))


def _float(blocks: Value, start: int, dtype: DType = F16) -> Value:
    word = U16 if dtype == F16 else U32
    weights = constant((256 ** np.arange(word.itemsize)).astype(word))
    parts = ops.step("mul", ops.cast(_bytes(blocks, start, word.itemsize), word), weights)
    total = ops.reduce(ops.for_sums(parts), "sum", [1], keepdims=True)
    return ops.cast(ops.bitcast(ops.cast(total, word), dtype), F32)


def _planes(data: Value, op: str, operands: Array, run: int) -> Value:
    """Each run of so many bytes gives a run of codes for each of the operands in turn."""
    count, width = data.shape
    runs = ops.reshape(data, (count, width // run, 1, run))
    planes = ops.step(op, runs, constant(operands.astype(U8)[:, None]))
    return ops.reshape(planes, (count, width * len(operands)))


def _fields(blocks: Value, start: int, count: int, bits: int, run: int) -> Value:
    """The fields of so many bytes. A run of bytes gives all its lowest fields first."""
    shifted = _planes(_bytes(blocks, start, count), "shift_right", np.arange(0, 8, bits), run)
    return ops.step("bit_and", shifted, 2**bits - 1)


def _joined(low: Value, high: Value, low_bits: int) -> Value:
    return ops.step("bit_or", low, ops.step("shift_left", high, low_bits))


def _less(codes: Value, offset: int) -> Value:
    return ops.step("sub", ops.cast(codes, F32), offset)


def _looked_up(table: Array, codes: Value) -> Value:
    return ops.gather(constant(table.astype(F32)), ops.cast(codes, S32), 0)


def _by_group(op: str, x: Value, factors: Value) -> Value:
    """Each of the factors applies to an equal part of its block."""
    count, groups = factors.shape
    parts = ops.reshape(ops.cast(x, F32), (count, groups, x.shape[1] // groups))
    return ops.reshape(ops.step(op, parts, ops.reshape(factors, (count, groups, 1))), x.shape)


_scaled = partial(_by_group, "mul")


def _small_block(blocks: Value, bits: int, has_minimum: bool) -> Value:
    start = 4 if has_minimum else 2
    codes = _fields(blocks, blocks.shape[1] - 16, 16, 4, 16)
    if bits == 5:
        codes = _joined(codes, _fields(blocks, start, 4, 1, 1), 4)
    if has_minimum:
        return _by_group("add", _scaled(codes, _float(blocks, 0)), _float(blocks, 2))
    return _scaled(_less(codes, 2 ** (bits - 1)), _float(blocks, 0))


def _whole_bytes(blocks: Value, start: int, count: int, scale_type: DType) -> Value:
    return _scaled(ops.cast(_bytes(blocks, start, count), S8), _float(blocks, 0, scale_type))


def _with_minima(blocks: Value, codes: Value, scales: Value, minima: Value, start: int) -> Value:
    scaled = _scaled(codes, _scaled(scales, _float(blocks, start)))
    return _by_group("sub", scaled, _scaled(minima, _float(blocks, start + 2)))


def _q2_k(blocks: Value) -> Value:
    both = _fields(blocks, 0, 16, 4, 16)
    codes = _fields(blocks, 16, 64, 2, 32)
    return _with_minima(blocks, codes, _bytes(both, 0, 16), _bytes(both, 16, 16), 80)


def _q3_k(blocks: Value) -> Value:
    codes = _joined(_fields(blocks, 32, 64, 2, 32), _fields(blocks, 0, 32, 1, 32), 2)
    scales = _joined(_fields(blocks, 96, 8, 4, 8), _fields(blocks, 104, 4, 2, 4), 4)
    return _scaled(_less(codes, 4), _scaled(_less(scales, 32), _float(blocks, 108)))


def _q4_or_q5_k(blocks: Value, bits: int) -> Value:
    codes = _fields(blocks, blocks.shape[1] - 128, 128, 4, 32)
    if bits == 5:
        codes = _joined(codes, _fields(blocks, 16, 32, 1, 32), 4)
    # Of eight 6-bit numbers, four have a byte each. The others' top bits fill those bytes.
    nibbles, factors = _fields(blocks, 12, 4, 4, 4), []
    for i in range(2):
        own = _bytes(blocks, 4 + 4 * i, 4)
        later = _joined(_bytes(nibbles, 4 * i, 4), ops.step("shift_right", own, 6), 4)
        factors.append(ops.concat([ops.step("bit_and", own, 63), later], 1))
    return _with_minima(blocks, codes, factors[0], factors[1], 0)


def _q6_k(blocks: Value) -> Value:
    codes = _joined(_fields(blocks, 0, 128, 4, 64), _fields(blocks, 128, 64, 2, 32), 4)
    scales = _scaled(ops.cast(_bytes(blocks, 192, 16), S8), _float(blocks, 208))
    return _scaled(_less(codes, 32), scales)


def _iq4_nl(blocks: Value) -> Value:
    return _scaled(_looked_up(_NONLINEAR, _fields(blocks, 2, 16, 4, 16)), _float(blocks, 0))


def _iq4_xs(blocks: Value) -> Value:
    scales = _joined(_fields(blocks, 4, 4, 4, 1), _fields(blocks, 2, 2, 2, 1), 4)
    values = _looked_up(_NONLINEAR, _fields(blocks, 8, 128, 4, 16))
    return _scaled(values, _scaled(_less(scales, 32), _float(blocks, 0)))


def _tq1_0(blocks: Value) -> Value:
    """A byte is a fraction of 256, whose digits in base 3 are the codes."""
    parts = [
        _planes(_bytes(blocks, start, count), "mul", 3 ** np.arange(digits), count)
        for start, count, digits in ((0, 32, 5), (32, 16, 5), (48, 4, 4))
    ]
    digits = _looked_up(np.arange(256) * 3 // 256 - 1, ops.concat(parts, 1))
    return _scaled(digits, _float(blocks, 52))


def _two_bits(blocks: Value, start: int, count: int, run: int, scale_start: int) -> Value:
    return _scaled(_less(_fields(blocks, start, count, 2, run), 1), _float(blocks, scale_start))


def _q1_0(blocks: Value) -> Value:
    signs = _less(ops.step("mul", _fields(blocks, 2, 16, 1, 1), 2), 1)
    return _scaled(signs, _float(blocks, 0))


def _float4(blocks: Value, scales: Array, groups: int, run: int) -> Value:
    values = _looked_up(_FLOAT4, _fields(blocks, groups, groups * run, 4, run))
    return _scaled(values, _looked_up(scales, _bytes(blocks, 0, groups)))


class _Format(NamedTuple):
    elements: int  # in a block
    size: int  # of a block, in bytes
    decode: Callable[[Value], Value]


_FORMATS = {
    "gguf:q1_0": _Format(128, 18, _q1_0),
    "gguf:q2_0": _Format(64, 18, partial(_two_bits, start=2, count=16, run=1, scale_start=0)),
    "gguf:q4_0": _Format(32, 18, partial(_small_block, bits=4, has_minimum=False)),
    "gguf:q4_1": _Format(32, 20, partial(_small_block, bits=4, has_minimum=True)),
    "gguf:q5_0": _Format(32, 22, partial(_small_block, bits=5, has_minimum=False)),
    "gguf:q5_1": _Format(32, 24, partial(_small_block, bits=5, has_minimum=True)),
    "gguf:q8_0": _Format(32, 34, partial(_whole_bytes, start=2, count=32, scale_type=F16)),
    "gguf:q8_1": _Format(32, 36, partial(_whole_bytes, start=4, count=32, scale_type=F16)),
    "gguf:q2_k": _Format(256, 84, _q2_k),
    "gguf:q3_k": _Format(256, 110, _q3_k),
    "gguf:q4_k": _Format(256, 144, partial(_q4_or_q5_k, bits=4)),
    "gguf:q5_k": _Format(256, 176, partial(_q4_or_q5_k, bits=5)),
    "gguf:q6_k": _Format(256, 210, _q6_k),
    "gguf:q8_k": _Format(256, 292, partial(_whole_bytes, start=4, count=256, scale_type=F32)),
    "gguf:iq4_nl": _Format(32, 18, _iq4_nl),
    "gguf:iq4_xs": _Format(256, 136, _iq4_xs),
    "gguf:tq1_0": _Format(256, 54, _tq1_0),
    "gguf:tq2_0": _Format(256, 66, partial(_two_bits, start=0, count=64, run=32, scale_start=64)),
    "gguf:mxfp4": _Format(32, 17, partial(_float4, scales=_POWER_SCALES, groups=1, run=16)),
    "gguf:nvfp4": _Format(64, 36, partial(_float4, scales=_FLOAT8_SCALES, groups=4, run=8)),
}


def _check_format(node: OnnxNode) -> None:
    if (name := node.attributes["format"]) not in _FORMATS:
        raise UnsupportedError(f"DequantizePacked with format={name!r}")


@operator("DequantizePacked", check=_check_format, limits="no `iq1`, `iq2` or `iq3` format")
def dequantize_packed(
    x: Value, *, format: str, shape: list[int], output_dtype: DType | None = None
) -> Value:
    elements, size, decode = _FORMATS[format]
    count = math.prod(shape) // elements
    if min(shape, default=-1) < 0 or shape[-1] % elements or output_dtype not in (None, *FLOATS):
        raise ValueError(f"blocks of {elements} floats cannot make {output_dtype} of shape {shape}")
    if x.dtype != U8 or x.shape != (count * size,):
        raise ValueError(f"x is {x}; shape {shape} takes a vector of {count * size} bytes")
    values = decode(ops.reshape(x, (count, size)))
    return ops.cast(ops.reshape(values, shape), output_dtype or F32)
