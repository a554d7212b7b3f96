"""A small model of each front end, wide in operators.

Running this file as a script writes those files of `version1/` that are missing. Never replace one:
it stands for the files that users have saved. Add a new one for what the format gains.
"""

from pathlib import Path

import ml_dtypes
import numpy as np

import dnnlpy as dn
from dnnlpy import ndimage

FOLDER = Path(__file__).parent / "version1"


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def onnx_model():
    import onnx.parser
    from onnx import numpy_helper

    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1, "local" : 1],
         producer_name: "tests", metadata_props: ["labels" : "cat,dog"]>
        wide (float[n, 2, h, 4] x, int64 turns) => (
            float[n, 3] scores, float[n, 2, ?, 4] looped, int64[1, ?] found, float[4] narrow
        ) {
            c = Conv<pads = [1, 1, 1, 1]>(x, w)
            p = MaxPool<kernel_shape = [2, 2], auto_pad = "SAME_UPPER">(c)
            g = com.microsoft.QuickGelu<alpha = 1.5>(p)
            means = local.Means(g)
            matrix = DequantizeLinear(nibbles, scale)
            product = MatMul(means, matrix)
            kept = ThresholdedRelu<alpha = -0.5>(product)
            scores = Softmax(kept)
            looped = Loop(turns, "", x) <body = step (int64 i, bool go, float[] a) => (
                bool again, float[] b
            ) {
                again = Identity(go)
                first = Constant<value = int64 {0}>()
                is_first = Equal(i, first)
                b = If(is_first) <
                    then_branch = yes () => (float[] t) { t = Concat<axis = 2>(a, x) },
                    else_branch = no () => (float[] e) { e = Neg(a) }
                >
            }>
            flat = Reshape(product, minus_one)
            positive = Relu(flat)
            found = NonZero(positive)
            from_halves = Cast<to = 1>(halves)
            from_bytes = Cast<to = 1>(bytes)
            narrow = Add(from_halves, from_bytes)
        }
        <domain: "local", opset_import: ["" : 21]>
        Means (a) => (b) {
            pooled = GlobalAveragePool(a)
            b = Flatten(pooled)
        }""")
    constants = {
        "w": noise(3, 2, 3, 3),
        "nibbles": np.arange(-4, 5).reshape(3, 3).astype(ml_dtypes.int4),
        "scale": np.float32(0.125),
        "minus_one": np.array([-1]),
        "halves": noise(4).astype(ml_dtypes.bfloat16),
        "bytes": noise(4).astype(ml_dtypes.float8_e4m3fn),
    }
    model.graph.initializer.extend(numpy_helper.from_array(v, k) for k, v in constants.items())
    return model


def torch_module():
    import torch
    import torch.nn.functional as F

    class Wide(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding = torch.nn.Embedding(6, 4)
            self.lstm = torch.nn.LSTM(3, 2, batch_first=True)

        def forward(self, ids, image):
            rows = self.embedding(ids) + torch.arange(ids.shape[1])[:, None] / ids.shape[1]
            rows = F.scaled_dot_product_attention(*[rows[None]] * 3, is_causal=True)[0]
            rows = F.pad(rows.roll(1, 1), (0, 0, 1, 0)).cumsum(1)
            rows[:, ::2] = 0.5
            plane = F.interpolate(rows[None], (3, 4), mode="bilinear")
            sampled = F.grid_sample(image, plane.reshape(1, 2, 3, 2).tanh(), align_corners=True)
            return self.lstm(sampled[0])[0], rows.var(2), image.argmax(1)

    torch.manual_seed(0)
    return Wide().eval()


def exported(module):
    import torch

    inputs = tuple(map(torch.from_numpy, CALLS["program"][0]))
    length = torch.export.Dim.DYNAMIC(min=4, max=64)
    return torch.export.export(module, inputs, dynamic_shapes=[{1: length}, None])


def function(x, *, gain=1.0):
    """It takes (n, 4, 6)."""
    post = [dn.post.add(noise(1, 4, 1)), dn.post.relu(0.1)]
    y = dn.conv(x, noise(4, 2, 3), noise(4), padding="same", groups=2, post_ops=post)
    pooled, indices = dn.max_pool(y, 2, return_indices=True)
    spread = dn.max_pool_backward(pooled, indices, y.shape, 2)
    back = dn.conv_backward_data(y, noise(4, 2, 3), x.shape, padding=1, groups=2)
    weights, _ = dn.conv_backward_weights(x, y, (4, 4, 1))
    normed = dn.layer_norm(dn.group_norm(dn.concat([spread, back], axis=1), 2))
    packed = dn.matmul(normed, dn.quantize_weights(noise(6, 2), bits=4, block=8))
    smooth = ndimage.uniform_filter(dn.resize(y, 9, mode="linear"), (1, 1, 3), mode="wrap")
    scores = dn.softmax(dn.matmul(smooth, noise(9, 2)) * gain)
    return packed, weights, dn.reduce(scores[:, ::-2].transpose(2, 0, 1), "max", 2)


CALLS = {
    "onnx": [(noise(n, 2, h, 4), np.array(turns)) for n, h, turns in ((1, 3, 1), (2, 5, 3))],
    "program": [(np.arange(n)[None] % 6, noise(1, 2, 3, 3)) for n in (5, 12)],
    "function": [(noise(n, 4, 6),) for n in (2, 1, 5)],
}


def model_and_oracle(kind):
    if kind == "onnx":
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        session = onnxruntime.InferenceSession(onnx_model().SerializeToString(), options)
        model = dn.load(onnx_model(), device="reference")
        return model, lambda x, turns: session.run(None, {"x": x, "turns": turns})
    if kind == "program":
        import torch

        module = torch_module()
        model = dn.load(exported(module), device="reference")
        return model, lambda *xs: [y.detach().numpy() for y in module(*map(torch.from_numpy, xs))]
    model = dn.compile(function, device="reference")
    model(*CALLS[kind][0])
    return model, function


def main():
    for kind, calls in CALLS.items():
        if not (path := FOLDER / f"{kind}.dnn").exists():
            model, oracle = model_and_oracle(kind)
            model.save(path)
            arrays = {}
            for i, inputs in enumerate(calls):
                arrays |= {f"{i}.input{j}": x for j, x in enumerate(inputs)}
                arrays |= {f"{i}.output{j}": y for j, y in enumerate(oracle(*inputs))}
            np.savez_compressed(path.with_suffix(".npz"), **arrays)


if __name__ == "__main__":
    main()
