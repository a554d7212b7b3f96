"""Measured times, the ratios that follow from them, and their files."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import geometric_mean, median_low

from benchmarks.suites import Comparison


@dataclass(frozen=True)
class Timing:
    """What was measured on one workload, by contestant."""

    turns: dict[str, list[float]]  # seconds a call in each round; empty if this CPU cannot run it
    path: str = ""  # dnnlpy's code path
    errors: dict[str, float] = field(default_factory=dict)  # a model's relative RMS error
    memory: dict[str, int] = field(default_factory=dict)  # peak bytes
    saturating: list[str] = field(default_factory=list)  # those whose sums of bytes are not exact

    def peers_in(self, comparison: Comparison) -> list[str]:
        barred = self.saturating if comparison.exact_only else []
        return [name for name in comparison.peers if name not in barred]

    def fastest(self, contestants: Iterable[str]) -> float | None:
        times = (median_low(self.turns[name]) for name in contestants if self.turns.get(name))
        return min(times, default=None)

    def smallest(self, contestants: Iterable[str]) -> float | None:
        return min((self.memory[name] for name in contestants if name in self.memory), default=None)


@dataclass(frozen=True)
class Score:
    """A comparison's outcome. It is not `complete` if some workloads or peers were left out."""

    comparison: Comparison
    ours: float
    peers: float
    flops: float
    lowest: float  # the ratio on the workload where it is worst
    complete: bool
    saturated: bool = False  # a peer that counts in it saturates

    @property
    def ratio(self) -> float:
        return self.peers / self.ours


@dataclass(frozen=True)
class Results:
    """One suite's timings by workload name, and where they were taken."""

    timings: dict[str, Timing]
    machine: str = ""
    peak_gflops: float | None = None

    def score(self, comparison: Comparison) -> Score | None:
        """Our figures against those of each workload's best peer, weighted by its count."""
        best = Timing.smallest if comparison.measure == "memory" else Timing.fastest
        rows = []
        whole_rows = 0
        saturated = False
        for work in comparison.workloads:
            timing = self.timings.get(work.name, Timing({}))
            ours = best(timing, [comparison.ours])
            peers = best(timing, timing.peers_in(comparison))
            if ours is not None and peers is not None:
                rows.append((work.count * ours, work.count * peers, work.count * work.flops))
                whole_rows += set(comparison.peers) <= set(timing.turns)
                saturated |= not set(timing.peers_in(comparison)).isdisjoint(timing.saturating)
        if not rows:
            return None
        combine = geometric_mean if comparison.measure == "mean" else sum
        ours, peers, flops = (combine(c) if all(c) else sum(c) for c in zip(*rows, strict=True))
        lowest = min(row[1] / row[0] for row in rows)
        complete = whole_rows == len(comparison.workloads)
        return Score(comparison, ours, peers, flops, lowest, complete, saturated)

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(".tmp")
        draft.write_text(json.dumps(asdict(self), indent=1))
        draft.replace(path)

    @classmethod
    def load(cls, path: Path) -> "Results":
        fields = json.loads(path.read_text())
        return cls({name: Timing(**t) for name, t in fields.pop("timings").items()}, **fields)
