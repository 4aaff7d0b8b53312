"""Turns the times of bench_ops.py into Markdown tables and a chart."""

import math
import statistics
from itertools import groupby
from pathlib import Path
from typing import Any

Result = dict[str, Any]
# These stay out of the geometric mean: glue, and what PyTorch has no single op for.
GLUE = ("add", "split_heads", "merge_heads")
COMPOSED = (
    "chain",
    "rope",
    "swiglu",
    "silu_mul",
    "gelu_mul",
    "relu2",
    "batch_norm, relu",
    "categorical",
    "closest",
    "min_channel",
    "fuse",
    "focal",
    "masked_mean",
    "normalize",
    "cosine",
)
HEADER = """\
| op | call, ms | × eager | × compiled | plain × eager | kernel × eager | × Candle | forward × Candle | of copy |
|---|--:|--:|--:|--:|--:|--:|--:|--:|"""

MODEL_HEADER = """\
| model | backward, ms | × eager | forward and backward, ms | × eager |
|---|--:|--:|--:|--:|"""


FORMULA_HEADER = """\
| formula | call, ms | × eager | × compiled | time over the hand-written op's |
|---|--:|--:|--:|--:|"""


def _group(result: Result) -> tuple[bool, bool, str, bool]:
    return result["allocator"] != "keep", result["size"] != "usual", result["size"], result["dtype"] != "f32"


def ratio(result: Result, theirs: str, ours: str = "backward") -> float:
    """The median over the rounds, each of which timed both under much the same load; NaN if there is none."""
    ratios = [times[theirs] / times[ours] for times in result["rounds"] if theirs in times]
    return float(statistics.median(ratios)) if ratios else math.nan


def _milliseconds(result: Result, name: str) -> str:
    return f"{statistics.median(times[name] for times in result['rounds']) * 1e3:.3f}"


def _model_line(result: Result) -> str:
    cells = [result["op"]]
    for theirs, ours in [("eager_alone", "backward_alone"), ("eager", "backward")]:
        cells += [_milliseconds(result, ours), f"{ratio(result, theirs, ours):.2f}"]
    return f"| {' | '.join(cells)} |"


def _formula_table(results: list[Result]) -> str:
    lines = [FORMULA_HEADER]
    for result in results:
        ratios = [ratio(result, "eager"), ratio(result, "compiled"), 1 / ratio(result, "by_hand")]
        cells = ["" if math.isnan(value) else f"{value:.2f}" for value in ratios]
        lines.append(f"| {' | '.join([result['op'], _milliseconds(result, 'backward'), *cells])} |")
    eager, compiled = (
        statistics.geometric_mean(ratio(row, theirs) for row in results) for theirs in ("eager", "compiled")
    )
    lines.append(
        f"| geometric mean | | {eager:.2f} | {'' if math.isnan(compiled) else f'{compiled:.2f}'} | |"
    )
    return "\n".join(lines)


def _line(result: Result) -> str:
    pairs = [("eager", "backward"), ("compiled", "backward"), ("eager", "plain"), ("eager", "kernel")]
    pairs += [("stock", "backward"), ("stock_forward", "forward")]
    ratios = [ratio(result, theirs, ours) for theirs, ours in pairs]
    cells = [
        result["op"],
        _milliseconds(result, "backward"),
        *("" if math.isnan(value) else f"{value:.2f}" for value in ratios),
        ""
        if result["multiplies"] or result["op"].startswith("chain")
        else f"{ratio(result, 'copy', 'kernel'):.0%}",
    ]
    return f"| {' | '.join(cells)} |"


def tables(results: list[Result]) -> str:
    parts = []
    for _, group in groupby(sorted(results, key=_group), _group):
        rows = list(group)
        allocator = "freed memory kept" if rows[0]["allocator"] == "keep" else "default allocator"
        parts.append(f"## {rows[0]['size']}, {rows[0]['dtype']}, {allocator}")
        if rows[0]["size"] == "models":
            parts.append("\n".join([MODEL_HEADER, *map(_model_line, rows)]))
            continue
        formulas = [row for row in rows if row["op"].startswith("fuse")]
        if others := [row for row in rows if row not in formulas]:
            parts.append("\n".join([HEADER, *map(_line, others)]))
        if formulas:
            parts.append(_formula_table(formulas))
        native = [row for row in rows if not row["multiplies"] and not row["op"].startswith(COMPOSED + GLUE)]
        if native:
            call, plain, kernel = (
                statistics.geometric_mean(ratio(row, "eager", ours) for row in native)
                for ours in ("backward", "plain", "kernel")
            )
            parts.append(
                f"Geometric mean over PyTorch's own memory-bound ops: {call:.2f} × eager for the call, "
                f"{plain:.2f} for the plain call, and {kernel:.2f} for the kernel."
            )
    return "\n\n".join(parts)


def write(results: list[Result], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    introduction = (
        "This page has the time of each op, forward plus backward, and its speed beside PyTorch and Candle.\n"
        "[Benchmarks](../benchmarks.md#method) explains the columns, and has the command that writes it."
    )
    (folder / "ops.md").write_text(f"# Times of each op\n\n{introduction}\n\n{tables(results)}\n")
    first = min(map(_group, results))
    _chart([result for result in results if _group(result) == first], folder / "ops.svg")


def _chart(results: list[Result], path: Path) -> None:
    # Imported here, since the tables alone need no matplotlib.
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "font.size": 9, "font.family": "sans-serif"})
    results = sorted(results, key=lambda result: ratio(result, "eager"))
    figure, axes = plt.subplots(figsize=(7.5, 1.2 + 0.2 * len(results)), layout="constrained")
    names = [result["op"] for result in results]
    for key, label, marker in [("eager", "PyTorch eager", "o"), ("compiled", "torch.compile", "x")]:
        ratios = [ratio(result, key) for result in results]
        axes.scatter(ratios, names, label=f"against {label}", marker=marker, zorder=3)
    axes.set_xscale("log")
    ticks = [0.5, 1, 2, 4, 8, 16, 32, 64]
    axes.set_xticks(ticks, [f"{tick}×" for tick in ticks])
    axes.minorticks_off()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.grid(color="0.9")
    axes.set_xlabel(
        f"speed of a whole forward and backward, {results[0]['dtype']}; right of the line is faster"
    )
    axes.legend(loc="lower right")
    figure.savefig(path, metadata={"Date": None})
