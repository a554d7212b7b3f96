"""What Intel's GPU compiler makes of the kernels. `benchmarks.gpu_isa` compiles many more."""

from functools import partial

import numpy as np
import pytest

import dnnlpy as dn
from benchmarks.gpu_isa import DEVICES, PRODUCTS, brgemm_call, compile_for, layer_call, source_of
from benchmarks.networks import conv, pool

pytestmark = pytest.mark.needs("ocloc")

LAYER = conv((32, 128, 28, 28), 128, 3)
FIRST_LAYER = conv((32, 3, 224, 224), 64, 7, 2)
POOL = pool("max_pool", (32, 64, 112, 112), 3, 2, 1)
BACKWARD = partial(
    dn.conv_backward_data,
    np.empty((32, 28, 28, 128), "f2").transpose(0, 3, 1, 2),
    np.empty((128, 128, 3, 3), "f2"),
    (32, 128, 56, 56),
    stride=2,
    padding=1,
)


@pytest.mark.parametrize(
    ("device", "call", "instruction", "share"),
    [
        ("skl", layer_call(LAYER, "f32"), "mad", 0.8),
        ("icllp", brgemm_call("f16"), "mad", 0.6),
        ("tgllp", layer_call(LAYER, "u8"), "dp4a", 0.6),
        ("tgllp", layer_call(FIRST_LAYER, "u8"), "dp4a", 0.1),
        ("xe_hp_sdv", layer_call(LAYER, "bf16"), "dpas", 0.2),
        ("dg2", layer_call(LAYER, "f16"), "dpas", 0.2),
        ("dg2", layer_call(FIRST_LAYER, "u8"), "dpas", 0.005),
        ("dg2", BACKWARD, "dpas", 0.2),
        ("dg2", brgemm_call("u8"), "dpas", 0.2),
        ("pvc", layer_call(LAYER, "u8"), "dpas", 0.2),
        ("pvc", brgemm_call("bf16"), "dpas", 0.2),
        ("pvc", layer_call(LAYER, "f32"), "mad", 0.8),
    ],
)
def test_a_product_has_its_instruction_and_does_not_spill(device, call, instruction, share):
    kernels = compile_for(device, source_of(DEVICES[device], call))
    (product,) = (isa for isa in kernels if isa.name in PRODUCTS)
    assert product.share(instruction) >= share
    assert not any(isa.spills for isa in kernels)


@pytest.mark.parametrize("device", DEVICES)
def test_pooling_does_not_spill(device):
    (isa,) = compile_for(device, source_of(DEVICES[device], layer_call(POOL, "f32")))
    assert not isa.spills


@pytest.mark.parametrize("device", ["dg2", "pvc"])
def test_attention_does_not_spill(device):
    call = partial(dn.attention, *[np.empty((8, 12, 128, 64), "f4")] * 3)
    assert not any(isa.spills for isa in compile_for(device, source_of(DEVICES[device], call)))


def test_a_spill_is_noticed():
    names = [f"v{i}" for i in range(12)]
    source = f"""
    __attribute__((intel_reqd_sub_group_size(8))) kernel void greedy(global float16 *p, int n) {{
        p += get_global_id(0);
        {" ".join(f"float16 {name} = p[{i}];" for i, name in enumerate(names))}
        while (n--) {{ {" ".join(f"{name} *= {name};" for name in names)} }}
        *p = {" + ".join(names)};
    }}"""
    first_try, *_ = compile_for("skl", source)
    assert first_try.spills and not first_try.share("dpas")
