"""Where a model's time goes."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from .._primitives.peak import measure_peak
from .segment import Segment, result_allocator
from .steps import Call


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


class Profiler:
    """Watches a call. What runs many times, as in a loop, has one row for all of them."""

    def __init__(self) -> None:
        self._rows: dict[Hashable, list[ProfileRow]] = {}
        self._runs: Counter[Hashable] = Counter()

    def segment(self, segment: Segment, given: Sequence[Any], call: Call) -> None:
        bound = segment.bind(given, call)
        self._runs[bound.compiled] += 1
        if bound.compiled in self._rows:
            return
        assert bound.program
        inputs = [each for place, each in enumerate(given) if place not in segment.on_host]
        results = [result_allocator(tensor, call)() for tensor in bound.outputs]
        bound.run(inputs, results)
        times = bound.program.time_each([*inputs, *results, *bound.fault_flags()])
        peak = measure_peak(bound.program.device) * 1e9
        nodes = bound.compiled.outline.nodes
        assert nodes
        self._rows[bound.compiled] = [
            ProfileRow(name, shape, path, seconds, 2 * work / seconds / peak if seconds else 0.0)
            for (name, path, shape, work), seconds in zip(nodes(bound.values), times, strict=True)
        ]

    def host_step(self, name: str, results: Sequence[Any], seconds: float) -> None:
        shape = getattr(results[0], "shape", ())
        (row,) = self._rows.get(name, [ProfileRow(name, shape, "host", 0.0, 0.0)])
        self._rows[name] = [row._replace(seconds=row.seconds + seconds)]
        self._runs[name] = 1

    def profile(self) -> Profile:
        return Profile(
            row._replace(seconds=row.seconds * self._runs[key])
            for key, rows in self._rows.items()
            for row in rows
        )
