"""Tiny random decoders, in each of the forms in which exporters write one."""

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

VOCABULARY, CONTEXT, LAYERS, HEADS, SHARED = 50, 400, 2, 6, 2
FORMS = ("grouped", "multi_head", "standard", "written_out")


class _Writer:
    def __init__(self):
        self.nodes, self.constants = [], []
        self.random = np.random.default_rng(0)

    def __call__(self, op, *inputs, outputs=None, domain="", **attributes):
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        outputs = outputs or [f"v{len(self.nodes)}"]
        self.nodes.append(helper.make_node(op, names, outputs, domain=domain, **attributes))
        return outputs[0]

    def _constant(self, array):
        name = f"c{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(array), name))
        return name

    def weights(self, *shape):
        return np.float32(self.random.standard_normal(shape) / shape[0] ** 0.5)

    def linear(self, x, depth, width):
        return self("Add", self("MatMul", x, self.weights(depth, width)), self.weights(width))

    def heads(self, x, count):
        return self("Transpose", self("Reshape", x, [0, 0, count, -1]), perm=[0, 2, 1, 3])


def decoder(form="grouped", depth=16, **options):
    """`options` are attributes of its attention."""
    w, hidden = _Writer(), HEADS * depth
    shared = HEADS if form == "multi_head" else SHARED
    angles = np.arange(CONTEXT)[:, None] * 100.0 ** -np.linspace(0, 1, depth // 2)
    tables = np.float32(np.cos(angles)), np.float32(np.sin(angles))
    total = w("Gather", w("Shape", "attention_mask"), 1)
    x = w("Gather", 7 * w.weights(VOCABULARY, hidden), "input_ids")
    pasts, presents = [], []
    for layer in range(LAYERS):
        past = [f"past_key_values.{layer}.{kind}" for kind in ("key", "value")]
        present = [f"present.{layer}.{kind}" for kind in ("key", "value")]
        pasts, presents = pasts + past, presents + present
        normed = w("RMSNormalization", x, 1 + w.weights(hidden))
        ends = {"outputs": [f"attended{layer}", *present]}
        if form == "grouped":
            last = w("Sub", w("ReduceSum", "attention_mask", [1], keepdims=0), 1)
            lengths = [w("Cast", each, to=TensorProto.INT32) for each in (last, total)]
            attended = w(
                "GroupQueryAttention", w.linear(normed, hidden, (HEADS + 2 * shared) * depth), "",
                "", *past, *lengths, *tables, domain="com.microsoft", num_heads=HEADS,
                kv_num_heads=shared, do_rotary=1, **ends, **options,
            )  # fmt: skip
        else:
            q, k, v = (w.linear(normed, hidden, n * depth) for n in (HEADS, shared, shared))
            q = w("RotaryEmbedding", q, "position_ids", *tables, domain="com.microsoft")
            k = w("RotaryEmbedding", k, *tables, "position_ids", num_heads=shared)
        if form == "multi_head":
            attended = w(
                "MultiHeadAttention", q, k, v, "", "", "", *past, domain="com.microsoft",
                num_heads=HEADS, unidirectional=1, **ends,
            )  # fmt: skip
        elif form == "standard":
            attended = w(
                "Attention", q, k, v, "", *past, q_num_heads=HEADS, kv_num_heads=shared,
                is_causal=1, **ends, **options,
            )  # fmt: skip
        elif form == "written_out":
            attended = _written_out(w, q, (k, v), past, present, total, depth)
        x = w("Add", x, w.linear(attended, hidden, hidden))
        x = w("Add", x, w.linear(w("Relu", w.linear(x, hidden, 20)), 20, hidden))
    w("MatMul", x, w.weights(hidden, VOCABULARY), outputs=["logits"])

    def port(name, *shape, kind=TensorProto.FLOAT):
        return helper.make_tensor_value_info(name, kind, shape)

    texts = {"input_ids": "tokens", "attention_mask": "total", "position_ids": "tokens"}
    inputs = [port(name, "batch", n, kind=TensorProto.INT64) for name, n in texts.items()]
    inputs += [port(name, "batch", shared, "past", "width") for name in pasts]
    outputs = [port("logits", "batch", "tokens", VOCABULARY)]
    outputs += [port(name, "batch", shared, "total", "width") for name in presents]
    graph = helper.make_graph(w.nodes, form, inputs, outputs, w.constants)
    opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets)


def _written_out(w, q, new, past, present, total, depth):
    def repeated(new, past, present):
        whole = w("Concat", past, w.heads(new, SHARED), axis=2, outputs=[present])
        spread = w("Expand", w("Unsqueeze", whole, [2]), [1, 1, HEADS // SHARED, 1, 1])
        return w("Reshape", spread, [0, HEADS, -1, depth])

    k, v = map(repeated, new, past, present)
    products = w("MatMul", w.heads(q, HEADS), w("Transpose", k, perm=[0, 1, 3, 2]))
    is_seen = w("LessOrEqual", w("Range", 0, total, 1), w("Unsqueeze", "position_ids", [1, 3]))
    mask = w("Where", is_seen, np.float32(0), np.finfo(np.float32).min)
    weights = w("Softmax", w("Add", w("Mul", products, np.float32(depth**-0.5)), mask))
    return w("Reshape", w("Transpose", w("MatMul", weights, v), perm=[0, 2, 1, 3]), [0, 0, -1])


def text(count, seed=0, batch=1):
    return np.random.default_rng(seed).integers(0, VOCABULARY, (batch, count))


def inputs_for(ids, start=0):
    """Those that are not carried."""
    batch, count = ids.shape
    return {
        "input_ids": ids,
        "attention_mask": np.ones((batch, start + count), np.int64),
        "position_ids": np.tile(np.arange(start, start + count), (batch, 1)),
    }


def whole_text(model, ids, depth=16):
    """ONNX Runtime's outputs for one call with no past."""
    session = onnxruntime.InferenceSession(model.SerializeToString())
    pasts = {
        port.name: np.zeros((len(ids), port.shape[1], 0, depth), np.float32)
        for port in session.get_inputs()[3:]
    }
    return session.run(None, inputs_for(ids) | pasts)
