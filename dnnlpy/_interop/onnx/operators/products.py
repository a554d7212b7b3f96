"""Matrix products."""

import math
import re
from collections import Counter
from typing import Literal

from ...._graph import ops
from ...._graph.graph import Value, apply, scalar
from ...._problems.determinant import Determinant
from ...._problems.errors import UnsupportedError
from ...._problems.gemm import Matmul
from ...._problems.result import Result
from ...._problems.types import BF16, F16, F32, F64, FLOATS, S64
from ..table import operator
from .common import unrounded, widened

_DIGIT_BITS = 16
_MAX_EXACT_TERMS = 2 ** (53 - 2 * _DIGIT_BITS)  # products of digits that float64 sums exactly


@operator("MatMul")
def matmul(a: Value, b: Value) -> Value:
    return ops.matmul(a, b) if a.dtype in FLOATS else _integer_matmul(a, b)


def _integer_matmul(a: Value, b: Value) -> Value:
    """Long multiplication on digits, so that it is exact and wraps around as NumPy's does."""
    if a.rank and a.shape[-1] > _MAX_EXACT_TERMS:
        raise UnsupportedError(f"integer products that sum over {_MAX_EXACT_TERMS} terms")
    total = scalar(0, S64)
    left = _digits(a)
    right = _digits(b)
    for i, a_digit in enumerate(left):
        for j, b_digit in enumerate(right[: len(left) - i]):
            product = ops.cast(ops.matmul(a_digit, b_digit), S64)
            total = ops.step("add", total, ops.step("mul", product, 1 << (i + j) * _DIGIT_BITS))
    return ops.cast(total, a.dtype)


def _digits(x: Value) -> list[Value]:
    """The digits of the two's complement of `x`, lowest first."""
    wide = ops.cast(x, S64)
    shifts = range(0, 8 * x.dtype.itemsize, _DIGIT_BITS)
    shifted = (ops.step("floor_div", wide, 1 << shift) for shift in shifts)
    return [ops.cast(ops.step("bit_and", each, (1 << _DIGIT_BITS) - 1), F64) for each in shifted]


@operator("Gemm")
def gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: Literal[0, 1] = 0,
    transB: Literal[0, 1] = 0,
    version: int,
) -> Value:
    if b.rank != 2 or (a.rank != 2 and version < 29):
        raise ValueError(f"A has shape {a.shape} and B {b.shape}; they must be matrices")
    a = ops.swap_last_axes(a) if transA and a.rank > 1 else a
    b = ops.swap_last_axes(b) if transB else b
    if a.dtype in (F16, BF16) and (alpha != 1 or (c and beta)):  # only the result is rounded
        product = apply(Matmul(Result(F32, None), ()), src=a, weights=b)
    else:
        product = matmul(a, b)
    if c is not None and ops.broadcast_shape(c.shape, product.shape) != product.shape:
        raise ValueError(f"C has shape {c.shape}, which does not broadcast to {product.shape}")
    terms = [(product, alpha), *([(c, beta)] if c and beta else [])]
    # A factor keeps its precision: it is not rounded to a half or to an integer.
    is_whole = a.dtype not in FLOATS and all(
        factor.is_integer() and abs(factor) < 2**31 for _, factor in terms
    )
    if not is_whole and any(factor != 1 for _, factor in terms):
        terms = [(widened(term), factor) for term, factor in terms]
    scaled = [term if factor == 1 else ops.step("mul", term, factor) for term, factor in terms]
    return ops.cast(ops.step("add", *scaled) if len(scaled) > 1 else scaled[0], a.dtype)


@operator("Einsum")
def einsum(*operands: Value, equation: str) -> Value:
    """Each operand in turn is multiplied into the result, as a batch of matrices."""
    terms, wanted = _parse_equation(equation, [each.rank for each in operands])
    dtype = operands[0].dtype
    # Only a single product or a single sum has no partial result that halves would round.
    lone = set(terms[0]) ^ set(terms[-1])
    if len(operands) > 2 or lone.difference(wanted):
        operands = tuple(map(unrounded, operands))
    labelled = [_diagonal(each, term) for each, term in zip(operands, terms, strict=True)]
    sizes: dict[str, int] = {}
    for x, term in labelled:
        for label, extent in zip(term, x.shape, strict=True):
            (sizes[label],) = ops.broadcast_shape((sizes.get(label, 1),), (extent,))
    (result, labels), *others = [
        (ops.expand(x, [sizes[label] for label in term]), term) for x, term in labelled
    ]

    def grouped(x: Value, term: list[str], *groups: list[str]) -> Value:
        """With one axis for each group of labels. Any other label is summed over."""
        order = [term.index(label) for group in groups for label in group]
        summed = [axis for axis in range(x.rank) if axis not in order]
        if summed:
            x = ops.cast(ops.reduce(ops.for_sums(x), "sum", summed, keepdims=True), x.dtype)
        shape = [math.prod(sizes[label] for label in group) for group in groups]
        return ops.reshape(ops.transpose(x, order + summed), shape)

    for i, (x, term) in enumerate(others):
        later = set(wanted).union(*(each for _, each in others[i + 1 :]))
        batch = [label for label in labels if label in term and label in later]
        inner = [label for label in labels if label in term and label not in later]
        rows = [label for label in labels if label not in term and label in later]
        columns = [label for label in term if label not in labels and label in later]
        left = grouped(result, labels, batch, rows, inner)
        right = grouped(x, term, batch, inner, columns)
        labels = batch + rows + columns
        result = ops.reshape(matmul(left, right), [sizes[label] for label in labels])
    return ops.cast(grouped(result, labels, *([label] for label in wanted)), dtype)


def _parse_equation(equation: str, ranks: list[int]) -> tuple[list[list[str]], list[str]]:
    """The labels of each operand's axes and of the result's. An ellipsis becomes numbers."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    texts = left.split(",")
    error = ValueError(f"the equation {equation!r} is invalid for operands of ranks {ranks}")
    is_term = re.compile(r"[a-zA-Z]*(\.\.\.[a-zA-Z]*)?").fullmatch
    if len(texts) != len(ranks) or not all(map(is_term, [*texts, right])):
        raise error

    def labels(text: str, hidden: int) -> list[str]:
        before, dots, after = text.partition("...")
        return [*before, *map(str, range(hidden if dots else 0, 0, -1)), *after]

    hidden = [rank - len(text.replace(".", "")) for text, rank in zip(texts, ranks, strict=True)]
    terms = list(map(labels, texts, hidden))
    counts = Counter(label for term in terms for label in term)
    if not arrow:
        right = "..." + "".join(sorted(k for k, n in counts.items() if n == 1 and k.isalpha()))
    wanted = labels(right, max(hidden))
    if list(map(len, terms)) != ranks or len(counts.keys() & wanted) != len(wanted):
        raise error
    return terms, wanted


def _diagonal(x: Value, term: list[str]) -> tuple[Value, list[str]]:
    """Takes the diagonal of the axes that share a label, until no label is left twice."""
    while twice := [label for label, count in Counter(term).items() if count > 1]:
        pair = [axis for axis, label in enumerate(term) if label == twice[0]][:2]
        rest = [axis for axis in range(x.rank) if axis not in pair]
        x = ops.transpose(x, rest + pair)
        *outer, rows, columns = x.shape
        if rows != columns:
            raise ValueError(f"the label {twice[0]!r} has both {rows} and {columns} elements")
        x = ops.cut(ops.reshape(x, (*outer, rows * rows)), -1, slice(None, None, rows + 1))
        term = [*(term[axis] for axis in rest), twice[0]]
    return x, term


@operator("Det", since=11)
def determinant(x: Value) -> Value:
    matrices = ops.reshape(x, (math.prod(x.shape[:-2]), *x.shape[-2:]))
    return ops.reshape(apply(Determinant(), src=matrices), x.shape[:-2])
