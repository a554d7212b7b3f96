"""Convolutions and their gradients: from options and shapes to problems."""

from collections.abc import Mapping
from dataclasses import dataclass

from . import types
from .epilogue import Step, fuse, operand_views, zero_point_views
from .problem import WINOGRAD_NEEDS, Conv, Description, WeightGradient
from .result import Result, require_shape, require_spatial
from .tensor import Spec, Tensor
from .window import Axis, Window

ALGORITHMS = ("auto", "direct", "winograd", "fast")


def _algorithm_for(algorithm: str, src: types.DType) -> str:
    """Only on halves may "fast" round Winograd's products. For float32 see `Conv.is_coarse`."""
    return "auto" if algorithm == "fast" and src not in (types.F16, types.BF16) else algorithm


def _are_plain_bytes(inputs: Mapping[str, Tensor]) -> bool:
    src = inputs["src"].dtype
    return (
        src in types.BYTES
        and inputs["weights"].dtype == types.S8
        and "weight_zero_point" not in inputs
        and ("src_zero_point" not in inputs or f"src_zero_{src}" in inputs)
    )


@dataclass(frozen=True)
class _Layer:
    """What the three passes of one layer have in common."""

    window: Window
    groups: int
    transposed: bool
    result: Result

    def geometry(
        self, src: tuple[int, ...], weights: tuple[int, ...], names: tuple[str, str]
    ) -> tuple[tuple[Axis, ...], tuple[int, ...]]:
        """The axes and the result's shape of the layer's forward pass."""
        require_spatial(names[0], src)
        if len(weights) != len(src):
            raise ValueError(
                f"{names[1]} has shape {weights}; it must have as many axes as {names[0]}, {src}"
            )
        if weights[0] % self.groups:
            raise ValueError(
                f"groups={self.groups} must divide the first axis of {names[1]}, {weights}"
            )
        taken, given = weights[1] * self.groups, weights[0]
        if self.transposed:
            taken, given = given, taken
        if src[1] != taken:
            raise ValueError(
                f"{names[0]} has {src[1]} channels, but {names[1]} of shape {weights} with "
                f"groups={self.groups} takes {taken}"
            )
        axes = self.window.axes(src[2:], weights[2:], self.transposed)
        return axes, (src[0], given, *(axis.dst for axis in axes))

    def grouped(self, weights: Tensor, transposed: bool) -> Tensor:
        """Weights as (groups, out_channels, in_channels, *kernel) of the pass at hand."""
        view = weights.split_first(self.groups)
        return view.permute(0, 2, 1, *range(3, len(view.shape))) if transposed else view


@dataclass(frozen=True)
class Forward(_Layer):
    post_ops: tuple[Step, ...]
    algorithm: str
    src_name: str = "x"
    prefers_bytes: bool = False  # as in `Conv`

    @property
    def names(self) -> Mapping[str, str]:
        return {"src": self.src_name, "weights": "w"}

    def describe(self, inputs: Mapping[str, Tensor]) -> Description:
        src, weights = inputs["src"], inputs["weights"]
        names = self.src_name, "w"
        axes, shape = self.geometry(src.shape, weights.shape, names)
        if "bias" in inputs:
            require_shape("bias", inputs["bias"].shape, shape[1:2])
        types.require(self.src_name, src.dtype, types.SOURCES)
        default = types.default_result(src.dtype, weights.dtype, "scale" in inputs)
        dtype = self.result.type(inputs, default)
        summed = types.sum_type(src.dtype, weights.dtype, dtype)
        epilogue = fuse(inputs, self.post_ops, summed, dtype)
        algorithm = _algorithm_for(self.algorithm, src.dtype)
        if src.dtype not in types.FLOATS or "weight_zero_point" in inputs:
            if algorithm == "winograd":
                raise ValueError(
                    "algorithm='winograd' is for float32 and halves, not integer or quantised data"
                )
            algorithm = "direct"
        weights = self.grouped(weights, self.transposed)
        groups, out_channels, in_channels = weights.shape[:3]
        problem = Conv(
            src.shape[0], groups, in_channels, out_channels, axes, self.transposed, summed,
            epilogue, algorithm, padding_mode=self.window.mode_for(axes),
            is_coarse=self.algorithm == "fast",
            may_transform_bytes=self.algorithm != "direct" and _are_plain_bytes(inputs),
            prefers_bytes=self.prefers_bytes and not self.transposed,
        )  # fmt: skip
        views = {"src": src, "weights": weights}
        views |= zero_point_views(inputs, src.shape[1], shape[1])
        views |= operand_views(epilogue, inputs, shape, channel_axis=1)
        return Description(problem, views, {"dst": self.result.spec(shape, dtype, src)})


@dataclass(frozen=True)
class BackwardData(_Layer):
    src_shape: tuple[int, ...]
    algorithm: str = "direct"
    post_ops: tuple[Step, ...] = ()

    @property
    def names(self) -> Mapping[str, str]:
        return {"src": "grad_y", "weights": "w"}

    def describe(self, inputs: Mapping[str, Tensor]) -> Description:
        grad, weights = inputs["src"], inputs["weights"]
        axes, shape = self.geometry(self.src_shape, weights.shape, ("src_shape", "w"))
        require_shape("grad_y", grad.shape, shape)
        types.require("grad_y", grad.dtype, types.FLOATS)
        dtype = self.result.type(inputs, grad.dtype)
        summed = types.sum_type(grad.dtype, weights.dtype, dtype)
        epilogue = fuse(inputs, self.post_ops, summed, dtype)
        weights = self.grouped(weights, not self.transposed)
        groups, out_channels, in_channels = weights.shape[:3]
        problem = Conv(
            shape[0], groups, in_channels, out_channels, tuple(axis.reversed() for axis in axes),
            not self.transposed, summed, epilogue, _algorithm_for(self.algorithm, grad.dtype),
            backward=True, is_coarse=self.algorithm == "fast",
        )  # fmt: skip
        views = {"src": grad, "weights": weights}
        views |= operand_views(epilogue, inputs, self.src_shape, channel_axis=1)
        return Description(problem, views, {"dst": self.result.spec(self.src_shape, dtype, grad)})


@dataclass(frozen=True)
class BackwardWeights(_Layer):
    weight_shape: tuple[int, ...]
    algorithm: str = "direct"
    with_bias: bool = True  # "grad_bias" is a second result

    @property
    def names(self) -> Mapping[str, str]:
        return {"grad": "x", "src": "grad_y"} if self.transposed else {"src": "x", "grad": "grad_y"}

    def describe(self, inputs: Mapping[str, Tensor]) -> Description:
        # The adjoint of a transposed layer has the same weights, with x and grad_y in each
        # other's place. The caller names them so.
        views = {name: inputs[name] for name in ("src", "grad")}
        src, grad = reversed(views.values()) if self.transposed else views.values()
        axes, shape = self.geometry(src.shape, self.weight_shape, ("x", "weight_shape"))
        require_shape("grad_y", grad.shape, shape)
        types.require("x", src.dtype, types.FLOATS)
        dtype = self.result.type(inputs, src.dtype)
        summed = types.sum_type(src.dtype, grad.dtype, dtype)
        results = {"dst": Spec(self.weight_shape, dtype, self.result.layout or "plain")}
        if self.with_bias:
            results["grad_bias"] = Spec(shape[1], dtype)
        if self.transposed:
            axes = tuple(axis.reversed() for axis in axes)
        problem = WeightGradient(
            shape[0], self.groups, self.weight_shape[1], self.weight_shape[0] // self.groups,
            axes, summed, "src" if self.transposed else "grad",
            "auto" if self.algorithm == "fast" else self.algorithm,
        )  # fmt: skip
        if self.algorithm == "winograd" and not problem.admits_winograd:
            raise ValueError(WINOGRAD_NEEDS)
        return Description(problem, views, results, {"dst": lambda t: t.split_first(self.groups)})
