"""What a user may choose about how a graph is compiled."""

from typing import Any, NamedTuple

from .._problems import arguments

PRECISIONS = ("float32",)


class Settings(NamedTuple):
    precision: str = "float32"
    algorithm: str = "auto"  # for the convolutions that name none

    @classmethod
    def parse(cls, precision: Any, algorithm: Any) -> "Settings":
        precision = arguments.choice("precision", precision, PRECISIONS)
        algorithm = "auto" if algorithm is None else algorithm
        return cls(precision, arguments.choice("algorithm", algorithm, ("auto", "direct")))
