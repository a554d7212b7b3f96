"""Two small models that between them reach every kind of kernel that a graph launches."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import dnnlpy as dn
from dnnlpy.verify._model import compare, compare_rounded


class SmallModel(NamedTuple):
    function: Callable[[Any], Any]
    x: NDArray[Any]

    def compiled(self, device: str, precision: str = "float32") -> dn.Model:
        return dn.compile(self.function, device=device, precision=precision)

    def require_right(self, found: NDArray[Any], precision: str = "float32") -> None:
        exact = self.compiled("reference")(self.x)
        if precision == "float32":
            deviation = compare(found, exact)
        else:
            deviation = compare_rounded(found, self.compiled("reference", precision)(self.x), exact)
        if not deviation.passed:
            raise AssertionError(f"the result is off: {deviation}")


def _weights(*shape: int, terms: int) -> NDArray[Any]:
    return np.random.default_rng([*shape, terms]).standard_normal(shape, np.float32) / terms**0.5


def _convolutional(x: Any) -> Any:
    relu = [dn.post.relu()]
    stem = _weights(8, 3, 3, 3, terms=27)
    x = dn.max_pool(dn.conv(x, stem, _weights(8, terms=9), padding=1, post_ops=relu), 2)
    y = dn.conv(x, _weights(8, 1, 3, 3, terms=9), groups=8, padding=1)
    y = dn.conv(y, _weights(8, 8, 3, 3, terms=72), padding=1, algorithm="winograd") + x
    y = dn.concat([y, dn.resize(x[:, :, ::2, ::2], (6, 5))], axis=1)
    return dn.reduce(y, "mean", (2, 3)) @ _weights(16, 8, terms=16)


def _transformer(x: Any) -> Any:
    batch, tokens, width = x.shape
    mixed = dn.layer_norm(x) @ _weights(width, 3 * width, terms=width)
    heads = mixed.reshape(batch, tokens, 3, 2, width // 2).transpose(2, 0, 3, 1, 4)
    y = dn.attention(heads[0], heads[1], heads[2], is_causal=True)
    x = y.transpose(0, 2, 1, 3).reshape(x.shape) @ _weights(width, width, terms=width) + x
    gelu = [dn.post.gelu_erf()]
    return dn.softmax(dn.matmul(x, _weights(width, 8, terms=width), post_ops=gelu))


SMALL_MODELS = {
    "convolutional": SmallModel(_convolutional, _weights(2, 3, 12, 10, terms=1)),
    "transformer": SmallModel(_transformer, _weights(1, 37, 8, terms=1)),
}
