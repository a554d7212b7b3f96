from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from .stream import Stream

BoundLaunch = tuple[Any, list[int], list[int], bytes, bool, Sequence[int], Sequence[int]]

def compile(queue: Any, source: bytes, options: bytes) -> bytes: ...
def load(queue: Any, binary: bytes, options: bytes, name: bytes) -> Any: ...
def device_info(device: Any, parameter: int) -> bytes: ...
def hold_until(queue: Any, event: Any) -> None: ...
def set_queue(memory: Any, queue: Any) -> None: ...
def prefer_huge_pages(pointer: int, size: int) -> None: ...

class Queue:
    def __init__(self, queue: Any) -> None: ...
    def wait(self) -> None: ...
    def copy(self, to: int, source: int, size: int) -> None: ...
    def reuse(self, usm_type: str, size: int) -> Any: ...

class Memory:
    stream: Stream
    usm_type: str
    users_queue: Any
    owner: Any
    lent: bool
    def __init__(
        self, stream: Stream, owner: Any, usm_type: str, size: int, users_queue: Any
    ) -> None: ...

class LaunchList:
    def __init__(
        self,
        queue: Queue,
        launches: Iterable[BoundLaunch],
        arguments: int,
        constants: list[Any],
        arena: Callable[[], Any] | None,
        one_core: bool,
        dispatcher: Any,
    ) -> None: ...
    def run(self, arrays: Iterable[Any], wait: bool) -> None: ...
    def time_each(self, arrays: Iterable[Any]) -> list[float]: ...

class Shortcut:
    def __init__(
        self,
        launches: LaunchList,
        hazards: Iterable[tuple[int, int, int, bool]],
        allocate: Callable[[], Any] | None,
        wait: bool,
    ) -> None: ...

def call_key(context: Any, inputs: Iterable[Any], outs: tuple[Any, ...]) -> Hashable: ...
def repeat_call(
    calls: dict[Hashable, Any], context: Any, inputs: Iterable[Any], out: Any
) -> Any: ...
