"""The rule that keeps an outlier from spoiling its neighbours in a Winograd tile.

Every result of a tile has a rounding error in proportion to the tile's peak, which is the largest
magnitude in its source. That is harmless where the result's own window holds a value near the peak.
A result whose window holds only zeros is set to 0. Any other must be summed directly.

Magnitudes are the bits of floats without their signs. As integers they have the order of the
floats, they cannot overflow or underflow, and a NaN is the largest.
"""

from ..ir import _dsl as ir

# A value is near the peak if it is at most so many powers of two below it. In a pretrained
# ResNet-50, the peak is up to 9 times a window's largest value.
FLOAT_OCTAVES = 5
SCALED_OCTAVES = 3  # products of 16-bit integers have fewer digits to spare

_MANTISSA_BITS = 23


def magnitude(value: ir.Expr) -> ir.Expr:
    return ir.bitcast(value, ir.Type(ir.Scalar.S32, value.type.lanes)) & 0x7FFFFFFF


def least_near(peak: ir.Expr, octaves: int) -> ir.Expr:
    """The smallest magnitude that is near the peak. It is never that of 0."""
    return ir.maximum(peak - (octaves << _MANTISSA_BITS), 1)
