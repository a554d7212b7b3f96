"""Where a model's time goes."""

from typing import NamedTuple

from .._graph.compiled import BoundGraph
from .._graph.text import operators
from .._primitives.peak import measure_peak
from .._problems.errors import DeviceError
from .._runtime.array import AnyArray


class ProfileRow(NamedTuple):
    operators: str  # all that are fused in the launch
    shape: tuple[int, ...]  # of its result
    path: str
    seconds: float
    share_of_peak: float  # a direct sum's multiply-adds, against the device's float32 peak


class Profile(tuple[ProfileRow, ...]):
    """A row for each launch, in order. It prints as a table."""

    def __str__(self) -> str:
        total = sum(row.seconds for row in self)
        share = sum(row.seconds * row.share_of_peak for row in self) / total if total else 0
        table = [("Operators", "Result", "Path", "Time, ms", "Share of peak")]
        for row in [*self, ProfileRow(f"All {len(self)} launches", (), "", total, share)]:
            peak = f"{row.share_of_peak:.0%}" if row.share_of_peak else ""
            shape = "x".join(map(str, row.shape))
            table.append((row.operators, shape, row.path, f"{row.seconds * 1e3:.3f}", peak))
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        return "\n".join(
            "  ".join(map("{:{}{}}".format, line, "<<<>>", widths)).rstrip() for line in table
        )

    __repr__ = __str__


def profile(bound: BoundGraph, inputs: list[AnyArray], results: list[AnyArray]) -> Profile:
    if bound.program is None:
        raise DeviceError("the reference launches no kernel, so it has no profile")
    bound.run(inputs, results)
    times = bound.program.time_each([*inputs, *results, *bound.fault_flags()])
    peak = measure_peak(bound.program.device) * 1e9
    return Profile(
        ProfileRow(
            operators(node.operation), shape, placed.plan.path, seconds,
            2 * multiply_adds / seconds / peak if seconds else 0.0,
        )
        for (node, _, placed), (shape, multiply_adds), seconds in zip(
            bound.compiled.planned, bound.compiled.work_of_nodes(bound), times, strict=True
        )
    )  # fmt: skip
