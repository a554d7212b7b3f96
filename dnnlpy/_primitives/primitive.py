"""What all primitive objects share: their own weights, their calls, and their pickles."""

import copy
import dataclasses
import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from .._problems import types
from .._problems.problem import Conv, Gemm, Operation
from .._problems.small_weights import fitted_to
from .._problems.tensor import Spec, Tensor, dense
from .._runtime import array as usm
from .._runtime import discovery
from .._runtime.array import AnyArray, geometry
from .._runtime.threads import get_num_threads
from ..codegen._emit import program
from ..post import PostOp
from ..tuning import ConvKey
from ..tuning._choose import key_of
from . import arrays, dispatch, options
from .calls import CallCache, PreparedCall
from .counting import exact_if_counting
from .options import Named
from .runner import DeviceRunner, ReferenceRunner, Runner
from .stamps import WeightsStamp, running_trace

PICKLE_VERSION = 2
MAX_OBJECT_CALLS = 64


class Primitive:
    """Compiled and packed once, for an example source; then run on any that is like it."""

    def _create(
        self,
        src: Any,
        parse: Callable[..., Operation],
        keywords: Named,
        post_ops: Any,
        out: Any,
        device: Any,
        layer: tuple[Any, Any, Any] | None = None,
    ) -> None:
        """`parse` takes the `keywords`. `layer` holds the weights, the bias and the `Quant`."""
        if (outs := arrays.writable(out)) and keywords["dtype"] is None:
            types.require("out", outs[0].dtype, types.SOURCES)
            keywords["dtype"] = outs[0].dtype
        steps, self._operands = options.post_op_steps(post_ops)
        self._operation = parse(steps, **keywords)
        self._own_operands = tuple(self._operands.values())
        self._out = out
        self._keywords = copy.deepcopy(keywords) | {"post_ops": tuple(post_ops)}  # for pickles
        weights = self._layer_arrays(*layer) if layer else {}
        if layer:
            self._keywords["quant"] = layer[2]
        taken = None if isinstance(src, Spec) else arrays.source(self._label("src"), src)
        self._example = dense(src) if taken is None else geometry(taken)
        given = self._readable(weights | self._operands)
        found = arrays.locate(device, (taken, *given.values(), *outs))
        # Where the example's queue chose the device, later calls need not be ordered with it.
        self._device = found and (discovery.own_device(found._stream) if device is None else found)
        on_gpu = found and not found.queue.sycl_device.is_cpu
        if not isinstance(device, str) and found and (on_gpu or device is not None):
            device = found.filter
        self._device_name = device
        self._stamp = WeightsStamp()
        self._install({name: given[name] for name in weights}, None)

    def _layer_arrays(self, w: Any, bias: Any, quant: Any) -> Named:
        return options.weights(w, bias, quant)

    def _label(self, name: str) -> str:
        return dispatch.label(name, self._operation.names)

    def _readable(self, named: Named) -> dict[str, AnyArray]:
        return {name: arrays.readable(self._label(name), obj) for name, obj in named.items()}

    def _install(self, weights: dict[str, AnyArray], previous: Runner | None) -> None:
        """Calls on other threads see either the old weights or the new, whole."""
        host = {name: np.asarray(array, order="C") for name, array in weights.items()}
        operation = self._operation
        if host:
            operation = fitted_to(exact_if_counting(operation, host["weights"]), host["weights"])
        calls = CallCache(MAX_OBJECT_CALLS)
        runner: Runner
        if self._device is None:
            runner = ReferenceRunner(operation, {name: a.copy() for name, a in host.items()})
        else:
            own = discovery.own_device(self._device._stream)
            resident = {name: usm.upload(array, own) for name, array in host.items()}
            target = previous.target if previous else self._device.target
            runner = DeviceRunner(operation, resident, self._device, target, calls)
            if isinstance(previous, DeviceRunner) and previous.operation == operation:
                runner.schedule = previous.schedule
        self._example_call = self._prepare_example(runner)
        self._runner = runner
        self._calls = calls  # last, so that these never get a shortcut to the old weights

    def _prepare_example(self, runner: Runner) -> PreparedCall:
        outs = [geometry(out) for out in arrays.writable(self._out)]
        inputs = self._geometries(self._example)
        return runner.prepare(runner.bind(inputs, outs), inputs, outs)

    def _geometries(self, src: Tensor) -> dict[str, Tensor]:
        operands = {name: geometry(array) for name, array in self._readable(self._operands).items()}
        return {"src": src, **operands}

    def __call__(self, src: Any, *operands: Any, out: Any = None) -> Any:
        """`operands`, when given, replace the arrays of the post-ops, in order."""
        return self._repeated(src, operands, out)

    def _repeated(self, src: Any, operands: tuple[Any, ...], out: Any) -> Any:
        if running_trace() is not None:  # which is quicker to ask than to call `note`
            self._stamp.note()
        calls, workers = self._calls, get_num_threads()
        out = self._out if out is None else out
        arguments = (src, operands, () if operands else self._own_operands, out)
        if (result := calls.repeat(workers, arguments, out)) is not None:
            return result
        return calls.learn(workers, arguments, out, partial(self._call_on, src, operands, out))

    def _call_on(self, src: Any, operands: tuple[Any, ...], out: Any) -> Any:
        return self._call({"src": src}, operands, out, src)

    def _call(self, named: Named, operands: tuple[Any, ...], out: Any, example: Any) -> Any:
        named = named | self._named_operands(operands)
        if (traced := dispatch.placeholder_in(named)) is not None:
            return traced.record(self._operation, named | self._runner.constants, out)
        inputs = dispatch.take(named, self._operation)
        self._require_like_example(inputs["src"])
        out = self._out if out is None else out
        return dispatch.finish(self._runner, inputs, arrays.writable(out), out, example)

    def _named_operands(self, operands: tuple[Any, ...]) -> Named:
        if operands and len(operands) != len(self._operands):
            raise TypeError(
                f"{len(operands)} operands were given, but the post-ops take {len(self._operands)}"
            )
        return dict(zip(self._operands, operands, strict=True)) if operands else self._operands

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
    def jobs(self) -> int:
        """How many independent jobs its longest launch has, for the example and present threads."""
        if self._device is None:
            return 1
        made = self._prepare_example(self._runner).plan
        launches = made.launches if made else ()
        # On a GPU, each work-group is a job.
        counts = (launch.values.get("jobs", math.prod(launch.groups)) for launch in launches)
        return int(max(counts, default=0))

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
        ends = (f"{end.dtype}{list(end.shape)}" for end in (self._example, self.result_spec()))
        facts = [" -> ".join(ends), f"path={self.path}"]
        facts += [] if self.key is None else [f"key='{self.key}'"]
        return f"<dnnlpy.{type(self).__name__} {' '.join(facts)}>"

    def __getstate__(self) -> dict[str, Any]:
        """The arguments that make it again, as host data. Nothing packed or compiled is kept."""
        keywords = dict(self._keywords, device=self._device_name)
        keywords["post_ops"] = [_on_host(post_op) for post_op in keywords["post_ops"]]
        if keywords["dtype"] is not None:
            keywords["dtype"] = types.parse(keywords["dtype"], types.SOURCES).name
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
        keywords = state["keywords"]
        if state["version"] == 1:
            keywords = _migrate_from_format_1(type(self), keywords)
        type(self).__init__(self, *state["arguments"], **keywords)


class WeightedPrimitive(Primitive):
    def set_weights(self, w: Any, bias: Any = None) -> None:
        """Copies and packs new weights of the same shape. Without `bias`, the present one stays.

        Nothing is built, except for a first bias, a type that the old one cannot hold, the direct
        sum that `"auto"` takes while all weights are -1, 0 or 1, or on AVX2 for bytes of another
        spread.
        """
        old = self._runner.constants
        new = self._readable(options.weights(w, bias, None))
        for name in new.keys() & old.keys():
            have = old[name]
            label = self._label(name)
            if new[name].shape != have.shape:
                raise ValueError(f"{label} has shape {new[name].shape}; it must keep {have.shape}")
            if self._stands_in(have.dtype, new[name].dtype):
                new[name] = np.asarray(new[name], have.dtype)
        if self._example.dtype in types.BYTES and old["weights"].dtype in types.BYTES:
            types.require(self._label("weights"), new["weights"].dtype, types.BYTES)
        same_type = new["weights"].dtype == old["weights"].dtype
        self._replace_weights(old | new, self._runner if same_type else None)

    def _replace_weights(self, weights: dict[str, AnyArray], previous: Runner | None) -> None:
        self._install(weights, previous)
        replaced, self._stamp = self._stamp, WeightsStamp()
        replaced.is_current = False

    def _stands_in(self, old: types.DType, new: types.DType) -> bool:
        """Whether values of the new type give the same results when they are kept in the old."""
        problem = self._example_call.binding.problem
        assert isinstance(problem, Conv | Gemm)
        return np.can_cast(new, old) or (old == problem.sum_type and old in types.FLOATS)


def _migrate_from_format_1(kind: type[Primitive], keywords: Named) -> Named:
    """Format 1 left `padding_mode` out when it was "zeros". Format 2 holds every option."""
    has_mode = "padding_mode" in inspect.signature(kind).parameters
    return {"padding_mode": "zeros"} | keywords if has_mode else keywords


def _on_host(post_op: PostOp) -> PostOp:
    held = tuple(np.array(arrays.view("post_ops", array)) for array in post_op._arrays)
    return dataclasses.replace(post_op, _arrays=held)
