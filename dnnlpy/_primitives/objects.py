"""The primitive objects. Each takes the keywords of its function, which documents them."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from .._problems.quant import Quant
from .._problems.tensor import Spec, Tensor
from .._runtime.array import AnyArray, geometry
from ..post import PostOp
from . import arrays, dispatch, options
from .options import Named
from .primitive import Primitive, WeightedPrimitive
from .quantized_weights import QuantizedWeights


class Convolution(WeightedPrimitive):
    """`conv`, with its weights copied and packed. `src` is an example array or a `Spec`."""

    __module__ = "dnnlpy"  # pickles name the public place

    def __init__(
        self, src: Any, w: Any, bias: Any = None, *, stride: Any = 1, padding: Any = 0,
        dilation: Any = 1, groups: int = 1, quant: Quant | None = None, algorithm: str = "auto",
        post_ops: Sequence[PostOp] = (), dtype: Any = None, layout: str | None = None,
        out: Any = None, device: Any = None, padding_mode: str = "zeros",
    ) -> None:  # fmt: skip
        keywords: Named = {
            "stride": stride, "padding": padding, "dilation": dilation, "groups": groups,
            "algorithm": algorithm, "dtype": dtype, "layout": layout, "padding_mode": padding_mode,
        }  # fmt: skip
        parse = partial(options.conv_forward, transposed=False, src_name="src")
        self._create(src, parse, keywords, post_ops, out, device, (w, bias, quant))


class ConvolutionTranspose(WeightedPrimitive):
    """`conv_transpose`, with its weights copied and packed."""

    __module__ = "dnnlpy"

    def __init__(
        self, src: Any, w: Any, bias: Any = None, *, stride: Any = 1, padding: Any = 0,
        output_padding: Any = 0, dilation: Any = 1, groups: int = 1, quant: Quant | None = None,
        post_ops: Sequence[PostOp] = (), dtype: Any = None, layout: str | None = None,
        out: Any = None, device: Any = None,
    ) -> None:  # fmt: skip
        keywords: Named = {
            "stride": stride, "padding": padding, "output_padding": output_padding,
            "dilation": dilation, "groups": groups, "dtype": dtype, "layout": layout,
        }  # fmt: skip
        parse = partial(options.conv_forward, transposed=True, src_name="src")
        self._create(src, parse, keywords, post_ops, out, device, (w, bias, quant))


class Pooling(Primitive):
    """`max_pool` or `avg_pool`, as `kind` is "max" or "avg"."""

    __module__ = "dnnlpy"

    def __init__(
        self, src: Any, kind: str, kernel: Any, *, stride: Any = None, padding: Any = 0,
        dilation: Any = 1, ceil_mode: bool = False, count_include_pad: bool = True,
        return_indices: bool = False, post_ops: Sequence[PostOp] = (), dtype: Any = None,
        layout: str | None = None, out: Any = None, device: Any = None,
        padding_mode: str = "zeros",
    ) -> None:  # fmt: skip
        keywords: Named = {
            "kind": kind, "kernel": kernel, "stride": stride, "padding": padding,
            "dilation": dilation, "ceil_mode": ceil_mode, "count_include_pad": count_include_pad,
            "return_indices": return_indices, "dtype": dtype, "layout": layout,
            "padding_mode": padding_mode,
        }  # fmt: skip
        parse = partial(options.pool_forward, src_name="src")
        self._create(src, parse, keywords, post_ops, out, device)

    def _require_like_example(self, src: AnyArray | Tensor) -> None:
        super()._require_like_example(src)
        shape = self._example.shape
        if len(src.shape) != len(shape) or src.shape[1] != shape[1]:
            raise ValueError(
                f"src has shape {src.shape}; this primitive is for {len(shape)} axes and "
                f"{shape[1]} channels"
            )


class _MatrixPrimitive(WeightedPrimitive):
    def _multiply(
        self, named: Named, b: Any, operands: tuple[Any, ...], out: Any, example: Any
    ) -> Any:
        """A call that brings its own `b` has nothing packed for it, and runs as a function."""
        self._stamp.note()
        if b is None:
            return self._call(named, operands, out, example)
        src = named["src"] = arrays.source("a", named["src"])
        self._require_like_example(src)
        named |= {**self._runner.constants, "weights": b, **self._named_operands(operands)}
        out = self._out if out is None else out
        return dispatch.call(self._operation, named, out, self._device or "reference", example)


class Matmul(_MatrixPrimitive):
    """`matmul`, with `b` copied and packed."""

    __module__ = "dnnlpy"

    def __init__(
        self, a: Any, b: Any, bias: Any = None, *, quant: Quant | None = None,
        post_ops: Sequence[PostOp] = (), dtype: Any = None, out: Any = None, device: Any = None,
        algorithm: str = "auto",
    ) -> None:  # fmt: skip
        self._quantized = b if isinstance(b, QuantizedWeights) else None
        parse = partial(options.matmul, form=options.packed_form(b))
        keywords = {"dtype": dtype, "algorithm": algorithm}
        self._create(a, parse, keywords, post_ops, out, device, (b, bias, quant))

    def _layer_arrays(self, w: Any, bias: Any, quant: Any) -> Named:
        return options.matrix(w, bias, quant)

    def __call__(self, src: Any, *operands: Any, out: Any = None, b: Any = None) -> Any:
        """With `b`, this one call multiplies by that."""
        if b is None:
            return self._repeated(src, operands, out)
        if self._quantized or isinstance(b, QuantizedWeights):
            raise TypeError("a call's own b cannot be or replace QuantizedWeights; use matmul")
        return self._multiply({"src": src}, b, operands, out, src)

    def set_weights(self, w: Any, bias: Any = None) -> None:
        """`QuantizedWeights` can be replaced only by others of the same shape, bits and block."""
        if options.packed_form(w) != options.packed_form(self._quantized):
            given = w if isinstance(w, QuantizedWeights) else "an array"
            raise ValueError(f"b is {given}; it must be like {self._quantized or 'an array'}")
        if self._quantized is None:
            return super().set_weights(w, bias)
        bias = self._runner.constants.get("bias") if bias is None else bias
        self._replace_weights(self._readable(options.matrix(w, bias, None)), None)
        self._quantized = w

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        if self._quantized:
            state["arguments"][1] = self._quantized
        return state


class Brgemm(_MatrixPrimitive):
    """`brgemm`, with `b` copied and packed."""

    __module__ = "dnnlpy"

    def __init__(
        self, a: Any, b: Any, bias: Any = None, *, alpha: float = 1.0, beta: float = 0.0,
        a_offsets: Any = None, b_offsets: Any = None, quant: Quant | None = None,
        post_ops: Sequence[PostOp] = (), dtype: Any = None, out: Any = None, device: Any = None,
    ) -> None:  # fmt: skip
        a = options.matrices("a", a)[0]
        b = options.matrices("b", b)[0]
        self._offsets = options.batch_offsets(a, b, a_offsets, b_offsets)
        keywords = {"dtype": dtype, "alpha": alpha, "beta": beta}
        self._create(a, options.brgemm, keywords, post_ops, out, device, (b, bias, quant))
        self._keywords["a_offsets"] = self._offsets.get("src_offsets")
        self._keywords["b_offsets"] = self._offsets.get("weights_offsets")

    def _geometries(self, src: Tensor) -> dict[str, Tensor]:
        offsets = {name: geometry(picks) for name, picks in self._offsets.items()}
        return super()._geometries(src) | offsets

    def __call__(
        self, src: Any, *operands: Any, out: Any = None, b: Any = None, a_offsets: Any = None,
        b_offsets: Any = None,
    ) -> Any:  # fmt: skip
        """`b` and the offsets, when given, stand in for the primitive's own in this one call."""
        if b is None and a_offsets is None and b_offsets is None:
            return self._repeated(src, operands, out)
        return self._call_on(src, operands, out, b, a_offsets, b_offsets)

    def _call_on(
        self, src: Any, operands: tuple[Any, ...], out: Any, b: Any = None, a_offsets: Any = None,
        b_offsets: Any = None,
    ) -> Any:  # fmt: skip
        a, example = options.matrices("a", src)
        b = None if b is None else options.matrices("b", b)[0]
        offsets = options.batch_offsets(
            a,
            self._runner.constants["weights"] if b is None else b,
            self._keywords["a_offsets"] if a_offsets is None else a_offsets,
            self._keywords["b_offsets"] if b_offsets is None else b_offsets,
        )
        return self._multiply({"src": a} | offsets, b, operands, out, example)

    def result_spec(self, src: Any = None) -> Spec:
        return super().result_spec(None if src is None else options.matrices("a", src)[0])

    def set_weights(self, w: Any, bias: Any = None) -> None:
        super().set_weights(options.matrices("b", w)[0], bias)
