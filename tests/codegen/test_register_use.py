"""With 16 registers, a tile's sums and operands leave none to spare."""

import re

import pytest


@pytest.mark.parametrize(("in_channels", "out_channels"), [(19, 23), (19, 24), (16, 23)])
def test_masks_of_ragged_channels_displace_no_sum(disassembly, in_channels, out_channels):
    script = f"""
        import numpy as np, dnnlpy as dn
        from dnnlpy._runtime import compiler, discovery

        x = np.ones((1, 60, 60, {in_channels}), np.float32).transpose(0, 3, 1, 2)
        w = np.ones(({out_channels}, {in_channels}, 3, 3), np.float32)
        layer = dn.Convolution(
            x, w, w[:, 0, 0, 0], padding=1, post_ops=[dn.post.relu()], device="cpu"
        )
        binary = compiler.binary_for(discovery.resolve("cpu"), layer.source)
    """
    listing = disassembly(script, CL_CONFIG_CPU_TARGET_ARCH="core-avx2", DNNLPY_CPU_ISA=None)
    loops = [part for part in re.split(r"\tj\w+ .*", listing) if part.count("vfmadd") >= 48]
    assert loops
    for loop in loops:
        assert not re.search(r"%ymm\d+,.*\(%r[sb]p\)", loop[loop.index("vfmadd") :])
