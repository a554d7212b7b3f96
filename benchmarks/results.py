"""Measured times, the ratios that follow from them, and their files."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median_low

from benchmarks.suites import Target


@dataclass(frozen=True)
class Timing:
    """One workload: each contestant's seconds a call in each round, and dnnlpy's code path."""

    turns: dict[str, list[float]]
    path: str = ""

    def seconds(self, contestant: str) -> float:
        return median_low(self.turns[contestant])

    def fastest(self, contestants: Iterable[str]) -> float | None:
        return min((self.seconds(name) for name in contestants if name in self.turns), default=None)


@dataclass(frozen=True)
class Score:
    """A target's outcome. It is not `complete` if some of its workloads or peers did not run."""

    target: Target
    ours: float
    peers: float
    flops: int
    complete: bool

    @property
    def ratio(self) -> float:
        return self.peers / self.ours

    @property
    def verdict(self) -> str:
        if not self.complete:
            return "partial"
        if self.target.goal is None:
            return ""
        return "met" if self.ratio >= self.target.goal else "missed"


@dataclass(frozen=True)
class Results:
    """One suite's timings by workload name, and where they were taken."""

    timings: dict[str, Timing]
    machine: str = ""
    peak_gflops: float | None = None

    def score(self, target: Target) -> Score | None:
        """Our total time against the total of each workload's fastest peer, weighted by count."""
        scores = []
        for work in target.workloads:
            timing = self.timings.get(work.name, Timing({}))
            ours, peers = timing.fastest([target.ours]), timing.fastest(target.peers)
            if ours is not None and peers is not None:
                all_peers = set(target.peers) <= set(timing.turns)
                n = work.count
                scores.append(Score(target, n * ours, n * peers, n * work.flops, all_peers))
        if not scores:
            return None
        complete = sum(score.complete for score in scores) == len(target.workloads)
        if target.each:
            scores = [min(scores, key=lambda score: score.ratio)]
        return Score(
            target,
            sum(score.ours for score in scores),
            sum(score.peers for score in scores),
            sum(score.flops for score in scores),
            complete,
        )

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(".tmp")
        draft.write_text(json.dumps(asdict(self), indent=1))
        draft.replace(path)

    @classmethod
    def load(cls, path: Path) -> "Results":
        fields = json.loads(path.read_text())
        return cls({name: Timing(**t) for name, t in fields.pop("timings").items()}, **fields)
