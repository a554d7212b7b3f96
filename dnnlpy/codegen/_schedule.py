"""The choices that change a convolution's speed."""

from collections.abc import Container, Mapping
from typing import NamedTuple

# For each algorithm of a generator, its parameters and the values that each may take.
Space = Mapping[str, Mapping[str, Container[int]]]


class Schedule(NamedTuple):
    """An algorithm and its parameters, sorted by name. No parameter changes a direct result."""

    algorithm: str = "direct"
    parameters: tuple[tuple[str, int], ...] = ()

    @classmethod
    def of(cls, algorithm: str, **parameters: int) -> "Schedule":
        return cls(algorithm, tuple(sorted(parameters.items())))

    def get(self, name: str) -> int:
        return dict(self.parameters)[name]

    def but(self, **changes: int) -> "Schedule":
        return Schedule.of(self.algorithm, **dict(self.parameters) | changes)


# For anything but a convolution, the only choice: whether its weights will be used again.
ONCE = Schedule()
REUSED = Schedule.of("direct", reused=1)
