"""Results as terminal tables and Markdown."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from rich import box
from rich.table import Column, Table

from benchmarks.holds import parts_of
from benchmarks.language import Generation
from benchmarks.libraries import Library
from benchmarks.models import Model, TrainingStep
from benchmarks.results import Results, Score, Timing
from benchmarks.suites import SUITES, Suite
from benchmarks.workloads import Workload

_SUMMARY = ("Work", "Ours", "Other", "Ratio", "Lowest", "Share of peak")
_NOTABLE_ERROR = 1e-4


def scores(suites: Mapping[str, Results]) -> Iterator[tuple[Score, Results]]:
    """Each title also tells of a hold, and of peers that saturate."""
    for name, results in suites.items():
        hold = parts_of(name)[1]
        for comparison in _suite(name).comparisons:
            if score := results.score(comparison):
                title = comparison.title + (f", held to {hold.title}" if hold else "")
                title += " (peers saturate)" * score.saturated
                yield replace(score, comparison=replace(comparison, title=title)), results


def _suite(run: str) -> Suite:
    return SUITES[parts_of(run)[0]]


def _milliseconds(seconds: float | None) -> str:
    return "" if seconds is None else f"{seconds * 1e3:.{3 if seconds < 0.01 else 1}f}"


def _megabytes(size: float) -> str:
    return f"{size / 1e6:.0f} MB"


def _share(flops: float, seconds: float, peak_gflops: float | None) -> str:
    return f"{flops / seconds / 1e9 / peak_gflops:.0%}" if flops and peak_gflops else ""


def _table(title: str, first: str, *others: str) -> Table:
    columns = [Column(name, justify="right") for name in others]
    return Table(first, *columns, title=title, title_justify="left", box=box.SIMPLE_HEAD)


def _cell(work: Workload, timing: Timing, contestant: str) -> str:
    """The time, then the rate, the error and the peak memory where they are worth a look."""
    parts = [_milliseconds(seconds := timing.fastest([contestant]))]
    # llama.cpp reads other bytes: its scales and its cache are halves.
    if seconds and isinstance(work, Generation) and work.written and contestant != "llama.cpp":
        parts.append(f"{work.bytes_read / seconds / 1e9:.1f} GB/s")
    if (error := timing.errors.get(contestant, 0)) >= _NOTABLE_ERROR:
        parts.append(f"error {error:.2%}")
    if contestant in timing.saturating:
        parts.append("saturates")
    if contestant in timing.memory:
        parts.append(_megabytes(timing.memory[contestant]))
    return ", ".join(parts)


def _ratio(suite: Suite, work: Workload, timing: Timing) -> str:
    comparison = next(each for each in suite.comparisons if work in each.workloads)
    ours = timing.fastest([comparison.ours])
    peers = timing.fastest(timing.peers_in(comparison))
    return f"{peers / ours:.2f}" if ours and peers else ""


def workload_table(name: str, results: Results) -> Table:
    """Every contestant's time. The ratio and rate are those of a workload's first comparison."""
    suite = _suite(name)
    timed = [c for c in suite.contestants() if any(c in t.turns for t in results.timings.values())]
    table = _table(f"{name}: ms a call", "", "count", *timed, "ratio", "GFLOP/s", "of peak", "path")
    for work in suite.workloads:
        if timing := results.timings.get(work.name):
            seconds = timing.fastest(suite.contestants(work)[:1])
            table.add_row(
                work.name,
                str(work.count),
                *(_cell(work, timing, contestant) for contestant in timed),
                _ratio(suite, work, timing),
                f"{work.flops / seconds / 1e9:.0f}" if seconds and work.flops else "",
                _share(work.flops, seconds, results.peak_gflops) if seconds else "",
                timing.path,
            )
    return table


def _summary_row(score: Score, results: Results) -> list[str]:
    comparison = score.comparison
    figures = [
        _megabytes(figure) if comparison.measure == "memory" else f"{_milliseconds(figure)} ms"
        for figure in (score.ours, score.peers)
    ]
    return [
        comparison.title + ("" if score.complete else " (in part)"),
        *figures,
        f"{score.ratio:.2f}",
        f"{score.lowest:.2f}" if len(comparison.workloads) > 1 else "",
        _share(score.flops, score.ours, results.peak_gflops),
    ]


def summary_table(suites: Mapping[str, Results]) -> Table:
    table = _table("Speed relative to the fastest peer, or to what follows the /", *_SUMMARY)
    for score, results in scores(suites):
        table.add_row(*_summary_row(score, results))
    return table


def _markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    rule = ["---", *["--:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))


def _model_table(name: str, results: Results) -> str:
    """Each model's times, for a suite of models."""
    suite = _suite(name)
    contestants = suite.contestants()
    rows = []
    for work in suite.workloads:
        timing = results.timings.get(work.name, Timing({}))
        cells = (_cell(work, timing, each) for each in contestants)
        rows.append([work.name, *cells, _ratio(suite, work, timing)])
    return _markdown_table([f"`{name}`, ms", *contestants, "Ratio"], rows)


def markdown(suites: Mapping[str, Results]) -> str:
    """The summary, a table for each suite of several models, and the machine."""
    tables = [_markdown_table(_SUMMARY, (_summary_row(*pair) for pair in scores(suites)))]
    for name, results in suites.items():
        workloads = _suite(name).workloads
        if len(workloads) > 1 and isinstance(
            workloads[0], Model | TrainingStep | Library | Generation
        ):
            tables.append(_model_table(name, results))
    machines = dict.fromkeys(results.machine for results in suites.values())
    peaks = dict.fromkeys(f"{r.peak_gflops:.0f}" for r in suites.values() if r.peak_gflops)
    return "\n\n".join([*tables, f"{'; '.join(machines)}. FMA peak: {', '.join(peaks)} GFLOP/s."])
