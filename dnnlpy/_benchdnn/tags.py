"""benchdnn's tags, which give the order of an array's axes in memory.

A tag lists the axes from the outermost in: `a` is axis 0, `b` is axis 1, and `x` stands for all
axes that have no letter. Only plain tags are supported, not blocked ones such as `aBx16b`.
"""

import re
from string import ascii_lowercase

from .errors import Unsupported

AxisOrder = tuple[int, ...]  # an array's axes, outermost first

PLAIN = "abx"
CHANNELS_LAST = "axb"

# Tags may also name the axes: batch and channels, or groups, outputs and inputs of weights.
_NAMED_AXES = ("nc", "oi", "goi")
_OTHER_TAG = re.compile(r"undef|grouped|([a-lx]+|[ncdhwgoi]+)([0-9]+[a-z])*", re.IGNORECASE)


def parse_tag(text: str) -> str | None:
    """A tag in the letters a, b, c ... and x, so that `nhwc` gives `axb`. None for `any`."""
    if text == "any":
        return None
    if _is_permutation(text):
        return text
    short = re.sub("dhw|hw|w", "x", text, count=1)
    for names in _NAMED_AXES:
        if sorted(short.replace("x", "", 1)) == sorted(names):
            return short.translate(str.maketrans(names, ascii_lowercase[: len(names)]))
    if _OTHER_TAG.fullmatch(text):
        raise Unsupported(f"tag {text}")
    raise ValueError(f"{text!r} is not a tag, such as any, abx or axb")


def axis_order(tag: str | None, rank: int) -> AxisOrder:
    """The order that a tag gives to `rank` axes. None is the plain order.

    Letters beyond the rank are dropped. In a tag with too few letters and no `x`, the last axis
    that it names is followed by the rest.
    """
    tag = tag or PLAIN
    if "x" not in tag:
        tag = tag.replace(max(tag), max(tag) + "x")
    unnamed = ascii_lowercase[len(tag) - 1 : rank]
    axes = map(ascii_lowercase.index, tag.replace("x", unnamed))
    return tuple(axis for axis in axes if axis < rank)


def weights_order(tag: str | None, rank: int) -> AxisOrder:
    """As `axis_order`, where the tag may name an extra first axis for the groups.

    dnnlpy keeps the groups within the first axis of the weights, so that letter is dropped.
    """
    if tag and len(tag) == (4 if "x" in tag else rank + 1):
        return tuple(axis - 1 for axis in axis_order(tag, rank + 1) if axis)
    return axis_order(tag, rank)


def batch_order(tag: str | None) -> AxisOrder:
    """The order of a batch of matrices. A tag that names two axes describes one matrix."""
    if tag and len(tag.replace("x", "")) <= 2:
        return 0, *(axis + 1 for axis in axis_order(tag, 2))
    return axis_order(tag, 3)


def _is_permutation(text: str) -> bool:
    letters = "".join(sorted(text.replace("x", "", 1)))
    return bool(letters) and "abcdefghijkl".startswith(letters)
