"""What all primitive objects share: their own weights, their calls, and their pickles."""

import dataclasses
from typing import Any

import numpy as np

from .._problems import types
from .._problems.problem import Conv, Operation
from .._problems.tensor import Spec, Tensor, dense
from .._runtime import array as usm
from .._runtime.array import AnyArray, geometry
from ..codegen._emit import program
from ..post import PostOp
from ..tuning import ConvKey
from ..tuning._choose import key_of
from . import arrays, dispatch
from .options import Named
from .runner import DeviceRunner, ReferenceRunner, Runner

PICKLE_VERSION = 1


class Primitive:
    """Compiled and packed once, for an example source; then run on any that is like it."""

    def _create(
        self,
        src: Any,
        operation: Operation,
        operands: Named,
        weights: Named,
        keywords: Named,
        out: Any,
        device: Any,
    ) -> None:
        """`keywords` are those that would make the same primitive again."""
        taken = None if isinstance(src, Spec) else arrays.source("src", src)
        self._example = dense(src) if taken is None else geometry(taken)
        self._operands, self._out = operands, out
        self._keywords = keywords | {"post_ops": tuple(keywords["post_ops"])}
        given = {name: arrays.readable(name, obj) for name, obj in (weights | operands).items()}
        self._device = dispatch.locate(device, (taken, *given.values()))
        on_gpu = self._device and not self._device.queue.sycl_device.is_cpu
        if not isinstance(device, str) and self._device and (on_gpu or device is not None):
            device = self._device.filter
        self._device_name = device
        self._operation = operation
        self._install({name: given[name] for name in weights}, None)

    def _install(self, weights: dict[str, AnyArray], previous: Runner | None) -> None:
        """Calls on other threads see either the old weights or the new, whole."""
        copies = {name: np.array(array, order="C") for name, array in weights.items()}
        runner: Runner
        if self._device is None:
            runner = ReferenceRunner(self._operation, copies)
        else:
            resident = {name: usm.upload(copy, self._device) for name, copy in copies.items()}
            target = previous.target if previous else self._device.target
            schedule = getattr(previous, "schedule", None)
            runner = DeviceRunner(self._operation, resident, self._device, target, schedule)
        outs = [geometry(out) for out in arrays.writable(self._out)]
        self._example_call = runner.prepare(self._geometries(self._example), outs)
        self._runner = runner

    def _geometries(self, src: Tensor) -> dict[str, Tensor]:
        operands = {n: geometry(arrays.readable(n, obj)) for n, obj in self._operands.items()}
        return {"src": src, **operands}

    def __call__(self, src: Any, *operands: Any, out: Any = None) -> Any:
        """`operands`, when given, replace the arrays of the post-ops, in order."""
        return self._call(self._runner, {"src": src}, operands, out, src)

    def _call(
        self, runner: Runner, named: Named, operands: tuple[Any, ...], out: Any, example: Any
    ) -> Any:
        if operands and len(operands) != len(self._operands):
            raise TypeError(
                f"{len(operands)} operands were given, but the post-ops take {len(self._operands)}"
            )
        named.update(zip(self._operands, operands, strict=True) if operands else self._operands)
        inputs = dispatch.take(named)
        self._require_like_example(inputs["src"])
        out = self._out if out is None else out
        return dispatch.finish(runner, inputs, arrays.writable(out), out, example)

    def _require_like_example(self, src: AnyArray | Tensor) -> None:
        if src.dtype != self._example.dtype:
            raise TypeError(
                f"src has type {src.dtype}; this primitive is for {self._example.dtype}"
            )

    def result_spec(self, src: Any = None) -> Spec:
        """The `Spec` of the result for `src`, an array or a `Spec`; by default, for the example."""
        if src is None:
            return self._example_call.binding.results["dst"]
        tensor = dense(src) if isinstance(src, Spec) else geometry(arrays.source("src", src))
        self._require_like_example(tensor)
        # A call may bring other operands, so the shapes of the present ones do not count.
        inputs = self._geometries(tensor)
        inputs |= {name: Tensor((), (), inputs[name].dtype) for name in self._operands}
        return self._runner.bind(inputs, []).results["dst"]

    @property
    def path(self) -> str:
        """The name of the code path."""
        if self._device is None:
            return "reference"
        made = self._example_call.plan
        return made.path if made else self._runner.target.path

    @property
    def source(self) -> str:
        """The OpenCL C of its kernels for the example. The reference has none."""
        made = self._example_call.plan
        if made is None:
            return ""
        kernels = (launch.kernel for launch in made.prepare + made.launches)
        return program(kernels, self._runner.target)

    @property
    def key(self) -> ConvKey | None:
        """A convolution's tuning key."""
        binding = self._example_call.binding
        if not isinstance(binding.problem, Conv):
            return None
        return key_of(binding.problem, binding.tensors, self._runner.target)

    def __repr__(self) -> str:
        result = self.result_spec()
        shapes = f"{self._example.dtype}{list(self._example.shape)} -> {result.dtype}{list(result.shape)}"
        facts = [shapes, f"path={self.path}"] + [f"key='{self.key}'"] * (self.key is not None)
        return f"<dnnlpy.{type(self).__name__} {' '.join(facts)}>"

    def __getstate__(self) -> dict[str, Any]:
        """The arguments that make it again, as host data. Nothing packed or compiled is kept."""
        keywords = dict(self._keywords, device=self._device_name)
        keywords["post_ops"] = [_on_host(post_op) for post_op in keywords["post_ops"]]
        if keywords["dtype"] is not None:
            keywords["dtype"] = types.parse(keywords["dtype"]).name
        constants = self._runner.constants
        weights = [np.asarray(constants[name]) for name in ("weights", "bias") if name in constants]
        example = Spec(self._example.shape, self._example.dtype, self._example.layout)
        return {"version": PICKLE_VERSION, "arguments": [example, *weights], "keywords": keywords}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] > PICKLE_VERSION:
            raise ValueError(
                f"this primitive was pickled in format {state['version']} by a newer dnnlpy; "
                f"this one reads up to format {PICKLE_VERSION}"
            )
        type(self).__init__(self, *state["arguments"], **state["keywords"])


class Weighted(Primitive):
    def set_weights(self, w: Any, bias: Any = None) -> None:
        """Copies and packs new weights of the same shape. Without `bias`, the present one stays."""
        old = self._runner.constants
        given = {"weights": w} if bias is None else {"weights": w, "bias": bias}
        new = {name: arrays.readable(name, obj) for name, obj in given.items()}
        for name in new.keys() & old.keys():
            if new[name].shape != old[name].shape:
                raise ValueError(f"{name} must keep shape {old[name].shape}, not {new[name].shape}")
        same_type = new["weights"].dtype == old["weights"].dtype
        self._install(old | new, self._runner if same_type else None)


def _on_host(post_op: PostOp) -> PostOp:
    held = tuple(np.asarray(arrays.view("post_ops", array)) for array in post_op._arrays)
    return dataclasses.replace(post_op, _arrays=held)
