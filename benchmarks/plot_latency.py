"""Plots throughput against latency, from what `against_vllm.py --curve` has measured. It needs matplotlib.

python benchmarks/plot_latency.py docs/throughput-latency.svg
"""

import argparse
import statistics
import sys
from pathlib import Path

import matplotlib
from comparison.record import RESULTS, SIDES, Record, record_path
from comparison.suites import CURVE
from matplotlib.figure import Figure

COLOURS = {"shardline": "#0b62a4", "tensorrt_only": "#7a7a7a", "vllm": "#d9730d"}
DTYPES = {"bf16": ("bf16", "o-"), "fp8": ("FP8", "s--")}
# Text stays text, which keeps the file small, and the same figures give the same bytes.
STYLE = {"svg.fonttype": "none", "svg.hashsalt": "", "axes.spines.top": False, "axes.spines.right": False}


def points(record: Record) -> list[tuple[float, float]]:
    """The seconds until all requests are answered, and output tokens a second."""
    return [
        (statistics.median_low(run.seconds for run in runs), record.tokens_per_second(batch))
        for batch in CURVE
        if (runs := record.runs.get(str(batch)))
    ]


def draw(results: Path, model_name: str) -> Figure:
    figure = Figure((7, 4), layout="constrained")
    axes = figure.subplots()
    for dtype, (label, style) in DTYPES.items():
        for side, name in SIDES.items():
            if measured := points(Record.read(record_path(results, model_name, dtype, side))):
                seconds, speeds = zip(*measured, strict=True)
                axes.plot(seconds, speeds, style, color=COLOURS[side], markersize=4, label=f"{name}, {label}")
    if not axes.lines:
        sys.exit(f"{results} has no curve for {model_name}. Run against_vllm.py --curve.")
    sizes = ", ".join(str(batch.requests) for batch in CURVE)
    axes.set_title(
        f"{model_name}: {sizes} requests of {CURVE[0].input_tokens}/{CURVE[0].output_tokens} tokens", size=10
    )
    axes.set(xlabel="Seconds until every request is answered", ylabel="Output tokens a second", xlim=0, ylim=0)
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.grid(alpha=0.25)
    axes.legend(frameon=False, loc="lower right")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path)
    parser.add_argument("--model", type=Path, default=Path("llama-3.1-8b"), help="as given to against_vllm.py")
    parser.add_argument("--results", type=Path, default=RESULTS)
    options = parser.parse_args()
    with matplotlib.rc_context(STYLE):
        draw(options.results, options.model.name).savefig(options.output, metadata={"Date": None})


if __name__ == "__main__":
    main()
