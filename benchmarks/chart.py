"""The summary chart: one bar for each comparison, growing from parity."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from benchmarks.report import scores
from benchmarks.results import Results

_AHEAD = "#2a78b5"
_BEHIND = "#d9822b"


def draw(suites: Mapping[str, Results], path: Path) -> None:
    rows = [score for score, _ in scores(suites) if score.complete]
    figure = Figure(figsize=(8, 1.4 + 0.27 * len(rows)), layout="constrained")
    axes = figure.subplots()
    ratios = [score.ratio for score in rows]
    colours = [_AHEAD if ratio >= 1 else _BEHIND for ratio in ratios]
    axes.barh(range(len(rows)), [ratio - 1 for ratio in ratios], 0.65, left=1, color=colours)
    lowest = {
        y: score.lowest for y, score in enumerate(rows) if len(score.comparison.workloads) > 1
    }
    axes.plot(list(lowest.values()), list(lowest), "k|", ms=9, mew=2, label="the worst workload")
    for y, score in enumerate(rows):
        axes.text(1.01, y, f"{score.ratio:.2f}", va="center", transform=axes.get_yaxis_transform())

    shown = [1, *ratios, *lowest.values()]
    ticks = [0.125, 0.25, 0.5, 0.75, 1, 1.5, 2, 3, 4, 8]
    axes.set_xscale("log")
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xlim(min(shown) / 1.1, max(shown) * 1.1)
    axes.set_xlabel("dnnlpy's speed relative to the fastest peer, or to what follows the /")
    axes.set_yticks(range(len(rows)), [score.comparison.title for score in rows])
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.axvline(1, color="#555555", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    # Text stays text and ids are fixed, so the file is small and equal results give equal files.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "dnnlpy"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
