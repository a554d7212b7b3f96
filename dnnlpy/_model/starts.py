"""Which outputs of a model feed which inputs, and the shapes in which that state starts."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from .source import Port, Ports

_PRESENT, _PAST = "present.", "past_key_values."


class Start(NamedTuple):
    shape: tuple[int, ...]
    grows: tuple[int, ...]  # the axes whose size nothing gives, so that they start empty
    follows: tuple[int, ...]  # those that take their size from another input
    guessed: int | None  # one of those, which has only been taken for the batch


def carried(ports: Ports, carry: Mapping[str, str] | None) -> dict[str, str]:
    """For each input that is carried, the output that feeds it."""
    if carry is None:
        presents = (name for name in ports.outputs if name.startswith(_PRESENT))
        pairs = {name: _PAST + name.removeprefix(_PRESENT) for name in presents}
        carry = {output: name for output, name in pairs.items() if name in ports.inputs}
        if not carry:
            raise ValueError(
                f"the model has no outputs {_PRESENT}* with inputs {_PAST}*; say which outputs "
                "feed which inputs, as in model.stateful({'new_state': 'state'})"
            )
    if not isinstance(carry, Mapping):
        raise TypeError(f"carry is {type(carry).__name__}; it must map outputs' names to inputs'")
    for output, name in carry.items():
        for kind, wanted, known in (
            ("output", output, ports.outputs),
            ("input", name, ports.inputs),
        ):
            if wanted not in known:
                raise ValueError(f"the model has no {kind} {wanted!r}; its {kind}s are {[*known]}")
            if type(known[wanted]) is not Port:
                raise ValueError(f"the {kind} {wanted!r} is no plain array, and cannot be carried")
        given, taken = ports.outputs[output].dtype, ports.inputs[name].dtype
        if given is not None and taken is not None and given != taken:
            raise ValueError(f"the output {output!r} is {given}, and the input {name!r} {taken}")
    feeds = {name: output for output, name in carry.items()}
    if len(feeds) < len(carry):
        raise ValueError("two outputs cannot feed one input")
    return feeds


def start_of(name: str, output: str, ports: Ports, others: Mapping[str, Any]) -> Start | None:
    """From the sizes that the file states or names, and the first call's other inputs."""
    declared, fed = ports.inputs[name].shape, ports.outputs[output].shape
    if declared is None:
        return None
    fed = fed if fed and len(fed) == len(declared) else (None,) * len(declared)
    arrays = {n: x for n, x in others.items() if getattr(x, "ndim", 0) and ports.inputs[n].shape}
    batches = {(ports.inputs[n].shape or ())[0]: x.shape[0] for n, x in reversed(arrays.items())}
    named = {
        size: extent
        for n, x in reversed(arrays.items())
        for size, extent in zip(ports.inputs[n].shape or (), x.shape, strict=True)
    }
    length = len(declared) - 2 if name.startswith(_PAST) else None
    free = [axis for axis, size in enumerate(declared) if not isinstance(size, int)]
    found: dict[int, int] = {}
    for axis in free:
        size = declared[axis]
        is_kept = size in batches or fed[axis] in (size, None)
        if size is not None and size in named and is_kept and axis != length:
            found[axis] = named[size]
    guessed = None
    batch = [extent for size, extent in batches.items() if not isinstance(size, int)]
    if free and batch and not found and free[0] <= 1 and free[0] != length:
        guessed = free[0]
        found[guessed] = batch[-1]
    shape = tuple(n if isinstance(n, int) else found.get(a, 0) for a, n in enumerate(declared))
    return Start(shape, tuple(axis for axis in free if axis not in found), tuple(found), guessed)
