"""Layers that run one after another on the device, with nothing of PyTorch's between them."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from ..._primitives import arrays
from .layers import Layer, Shape, new_tensor


@dataclass
class Step:
    """A layer, and the places of what it reads among a segment's inputs and earlier results."""

    layer: Layer
    src: int
    parameters: list[int]
    operands: list[int]
    dtype: Any
    layout: str
    leaves: bool  # its result is a new tensor, and not a buffer of ours
    finished: list[int]  # the buffers that no later step reads
    shapes: tuple[Any, Shape] = (None, ())  # the last call's source and weights, and its result


class Buffers:
    """The spare arrays of one graph, shared by its segments and by all threads.

    The device works in the order of the calls, so a buffer is spare once its last reader is queued.
    """

    def __init__(self, device: Any) -> None:
        self._device = device
        self._spare: dict[Any, list[Any]] = defaultdict(list)

    def take(self, kind: tuple[Shape, Any, str]) -> Any:
        try:
            return self._spare[kind].pop()  # the last one given back is still in the cache
        except IndexError:
            shape, dtype, layout = kind
            return arrays.empty(shape, dtype, layout=layout, device=self._device)

    def give(self, kind: tuple[Shape, Any, str], buffer: Any) -> None:
        self._spare[kind].append(buffer)

    def clear(self) -> None:
        self._spare = defaultdict(list)


class Segment:
    def __init__(self, steps: list[Step], buffers: Buffers) -> None:
        self._steps, self._buffers = steps, buffers

    def run(self, *inputs: Any) -> list[Any]:
        """The results that leave. Writing a tensor waits for the device; all else is queued."""
        values, kinds, results = list(inputs), dict[int, Any](), []
        for step in self._steps:
            src, parameters = values[step.src], [values[i] for i in step.parameters]
            operands = [values[i] for i in step.operands]
            kind = self._shape(step, src, parameters), step.dtype, step.layout
            if step.leaves:
                out = new_tensor(*kind)
                results.append(out)
            else:
                kinds[len(values)] = kind
                # A residual that nothing else needs is updated in place.
                residuals = [i for i in step.finished if i != step.src and kinds[i] == kind]
                out = values[residuals[0]] if residuals else self._buffers.take(kind)
            step.layer.run(src, parameters, operands, out)
            values.append(out)
            for i in step.finished:
                if values[i] is not out:
                    self._buffers.give(kinds[i], values[i])
        return results

    def _shape(self, step: Step, src: Any, parameters: list[Any]) -> Shape:
        given = src.shape, parameters[0].shape if parameters else ()
        last, shape = step.shapes
        if given != last:
            if last is not None:  # or every size ever seen would keep its buffers
                self._buffers.clear()
            shape = step.layer.shape(tuple(given[0]), tuple(given[1]))
            step.shapes = given, shape
        return shape
