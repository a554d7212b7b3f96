from collections.abc import Callable, Hashable, Iterable
from typing import Any

from .stream import Stream

_Range = tuple[int, ...]

def compile(queue: Any, source: bytes, options: bytes) -> bytes: ...
def load(queue: Any, binary: bytes, options: bytes, name: bytes) -> Any: ...
def device_info(device: Any, parameter: int) -> bytes: ...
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
    lent: bool
    def __init__(
        self, stream: Stream, owner: Any, usm_type: str, size: int, users_queue: Any
    ) -> None: ...

class Sequence:
    def __init__(
        self,
        queue: Queue,
        launches: Iterable[tuple[Any, list[int], bytes, bool, _Range, _Range]],
        arguments: int,
        fixed: list[Any],
    ) -> None: ...
    def run(self, arrays: Iterable[Any], wait: bool) -> None: ...

class Shortcut:
    def __init__(
        self,
        sequence: Sequence,
        hazards: Iterable[tuple[int, int, int, bool]],
        allocate: Callable[[], Any] | None,
        wait: bool,
    ) -> None: ...

class Shortcuts:
    def __init__(self, variables: list[bytes], capacity: int) -> None: ...
    def add(
        self, context: Hashable, inputs: Iterable[Any], out: Any, shortcut: Shortcut
    ) -> None: ...
    def run(self, context: Hashable, inputs: Iterable[Any], out: Any) -> Any: ...
