"""Seeded random functions with free sizes, called at many sizes in any order."""

import numpy as np
import pytest
from tolerances import F32_MODEL, F32_ROUNDING

import dnnlpy as dn


class RandomFunction:
    """Of two images (N, C, H, W). No choice depends on N, H or W, so every trace is alike."""

    def __init__(self, seed):
        self.seed = seed

    def __call__(self, x, other):
        self.rng = np.random.default_rng(self.seed)
        self.values = [other, x]
        kinds = [getattr(self, name) for name in dir(self) if name.startswith("add_")]
        for _ in range(self.rng.integers(3, 7)):
            source = self.values[-1] if self.rng.random() < 0.8 else self.pick(*self.values)
            self.values.append(self.pick(*kinds)(source))
        return self.values[-1], self.pick(*self.values)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def noise(self, *shape):
        return self.rng.standard_normal(shape, np.float32) / np.float32(np.prod(shape[1:]) ** 0.5)

    def like(self, x):
        """An earlier value, resized to the height and the width of `x`."""
        mode = self.pick("nearest", "linear", "area")
        return dn.resize(self.pick(*self.values), x.shape[2:], mode=mode)

    def add_conv(self, x):
        channels, kernel = x.shape[1], self.pick(1, 3, 3, 5)
        groups = self.pick(1, 1, channels)
        w = self.noise(
            channels if groups > 1 else self.pick(3, 32), channels // groups, kernel, kernel
        )
        options = {"stride": self.pick(1, 1, 2), "padding": self.pick("same", kernel // 2)}
        return dn.conv(x, w, groups=groups, padding_mode=self.pick("zeros", "replicate"), **options)

    def add_transposed_conv(self, x):
        w = self.noise(8, x.shape[1], 3, 3).swapaxes(0, 1)
        return dn.conv_transpose(x, w, stride=2, padding=1, output_padding=self.pick(0, 1))

    def add_pool(self, x):
        pool = self.pick(dn.max_pool, dn.avg_pool)
        return pool(x, 3, stride=self.pick(1, 2), padding=1, ceil_mode=self.pick(False, True))

    def add_gradients(self, x):
        """The weights' gradient is a sum over all free axes."""
        channels = x.shape[1]
        groups = self.pick(1, 1, channels)
        options = {"padding": 1, "groups": groups, "algorithm": self.pick("direct", "auto")}
        shape = (channels, channels // groups, 3, 3)
        of_w, of_bias = dn.conv_backward_weights(x, x, shape, **options)
        mean = (of_w + of_bias.reshape(-1, 1, 1, 1)) / (x.size + 1)
        return dn.conv_backward_data(x, mean, x.shape, padding=1, groups=groups)

    def add_upsampling(self, x):
        return self.add_conv(dn.resize(x, [2 * extent for extent in x.shape[2:]]))

    def add_skip(self, x):
        other = self.like(x)
        return x + other[:, :1] if self.pick(False, True) else dn.concat([x, other], 1)

    def add_concat(self, x):
        return dn.concat([x, -x[:, :, ::2]], 2)

    def add_slice(self, x):
        part = self.pick(slice(None, None, -1), slice(None, None, 2), slice(-3, None), slice(5))
        return x[..., part] if self.pick(False, True) else x[:, :, x.shape[2] // 2 :]

    def add_transpose(self, x):
        return abs(x.transpose(0, 1, 3, 2))

    def add_reduction(self, x):
        axes = self.pick(1, 2, 3, (2, 3), (0, 2, 3))
        return x - dn.reduce(x, "sum", axes, keepdims=True) / (x.size + 1)

    def add_norm(self, x):
        if self.pick(False, True):
            return dn.softmax(x, self.pick(1, 2, 3))
        return dn.group_norm(x, self.pick(1, x.shape[1]), eps=0.1)

    def add_attention(self, x):
        """The rows of pixels are the heads."""
        tokens = x.transpose(0, 2, 3, 1)
        q = tokens @ self.noise(x.shape[1], x.shape[1])
        return dn.attention(q, tokens, tokens, is_causal=self.pick(False, True)).transpose(
            0, 3, 1, 2
        )

    def add_product(self, x):
        """Its sums run over free sizes."""
        batch, channels, height, width = x.shape
        rows = x.reshape(batch, channels, height * width)
        return (rows @ rows.transpose(0, 2, 1) / (height * width * channels) @ rows).reshape(
            x.shape
        )


def shapes(seed):
    """The first two make the axes free. A class may then begin with any of the others."""
    rng = np.random.default_rng(seed)
    channels = [3, 8, 32][seed % 3]
    extents = [(2, 6, 6), (3, 3, 3), (1, 9, 14), (0, 5, 7), (2, 1, 8), (2, 2, 2), (4, 31, 18)]
    extents += rng.integers(2, (5, 24, 24), (4, 3)).tolist()
    ordered = [(2, 5, 8), (3, 12, 12), *rng.permutation(extents).tolist()]
    return [(batch, channels, height, width) for batch, height, width in ordered]


def check(seed, device):
    rng = np.random.default_rng(seed)
    model = dn.compile(RandomFunction(seed), device=device)
    for shape in shapes(seed):
        x = rng.standard_normal(shape, np.float32)
        # Its strides are free too.
        other = rng.standard_normal((*shape[:3], shape[3] + rng.integers(1, 4)), np.float32)
        other = other[..., : shape[3]]
        expected = dn.compile(RandomFunction(seed), device="reference")(x, other)
        for found, wanted in zip(model(x, other), expected, strict=True):
            assert found.shape == wanted.shape
            # Where all results cancel to 0, only the inputs give the errors a scale.
            tolerance = F32_MODEL * np.abs(wanted).max(initial=0) or F32_ROUNDING
            np.testing.assert_allclose(found, wanted, F32_MODEL, tolerance, err_msg=f"at {shape}")


@pytest.mark.parametrize(
    "seed", [seed if seed < 2 else pytest.param(seed, marks=pytest.mark.slow) for seed in range(60)]
)
def test_every_size_matches_the_reference(device, seed):
    check(seed, device)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(100, 120))
def test_with_the_portable_kernels_of_a_gpu(device, seed, monkeypatch):
    monkeypatch.setenv("DNNLPY_ARCH", "unknown")
    check(seed, device)
