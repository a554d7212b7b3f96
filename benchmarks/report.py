"""Results as terminal tables and Markdown."""

from collections.abc import Iterator, Mapping

from rich import box
from rich.table import Column, Table

from benchmarks.results import Results, Score
from benchmarks.suites import SUITES

_SUMMARY = ("Work", "Ours, ms", "Other, ms", "Ratio", "Target", "Outcome", "Share of peak")
_STYLES = {"met": "green", "missed": "red"}


def scores(suites: Mapping[str, Results]) -> Iterator[tuple[Score, Results]]:
    for name, results in suites.items():
        for target in SUITES[name].targets:
            if score := results.score(target):
                yield score, results


def _milliseconds(seconds: float | None) -> str:
    return "" if seconds is None else f"{seconds * 1e3:.{3 if seconds < 0.01 else 1}f}"


def _share(flops: int, seconds: float, peak_gflops: float | None) -> str:
    return f"{flops / seconds / 1e9 / peak_gflops:.0%}" if flops and peak_gflops else ""


def _table(title: str, first: str, *others: str) -> Table:
    columns = [Column(name, justify="right") for name in others]
    return Table(first, *columns, title=title, title_justify="left", box=box.SIMPLE_HEAD)


def workload_table(name: str, results: Results) -> Table:
    """Every contestant's time. The ratio and rate are those of the suite's first target."""
    suite = SUITES[name]
    ours, peers = suite.targets[0].ours, suite.targets[0].peers
    timed = [c for c in suite.contestants if any(c in t.turns for t in results.timings.values())]
    table = _table(f"{name}: ms a call", "", "count", *timed, "ratio", "GFLOP/s", "of peak", "path")
    for work in suite.workloads:
        if timing := results.timings.get(work.name):
            seconds, best = timing.fastest([ours]), timing.fastest(peers)
            table.add_row(
                work.name,
                str(work.count),
                *(_milliseconds(timing.fastest([contestant])) for contestant in timed),
                f"{best / seconds:.2f}" if seconds and best else "",
                f"{work.flops / seconds / 1e9:.0f}" if seconds and work.flops else "",
                _share(work.flops, seconds, results.peak_gflops) if seconds else "",
                timing.path,
            )
    return table


def _summary_row(score: Score, results: Results) -> list[str]:
    return [
        score.target.title,
        _milliseconds(score.ours),
        _milliseconds(score.peers),
        f"{score.ratio:.2f}",
        f"{score.target.goal:.2f}" if score.target.goal else "",
        score.verdict,
        _share(score.flops, score.ours, results.peak_gflops),
    ]


def summary_table(suites: Mapping[str, Results]) -> Table:
    table = _table("Speed relative to the fastest peer, or to what follows the /", *_SUMMARY)
    for score, results in scores(suites):
        table.add_row(*_summary_row(score, results), style=_STYLES.get(score.verdict))
    return table


def markdown(suites: Mapping[str, Results]) -> str:
    rule = ["---", *["--:"] * (len(_SUMMARY) - 1)]
    rows = [_SUMMARY, rule, *(_summary_row(*pair) for pair in scores(suites))]
    machines = dict.fromkeys(results.machine for results in suites.values())
    peaks = dict.fromkeys(f"{r.peak_gflops:.0f}" for r in suites.values() if r.peak_gflops)
    table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    return f"{table}\n\n{'; '.join(machines)}. FMA peak: {', '.join(peaks)} GFLOP/s."
