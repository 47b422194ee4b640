"""The comparison as Markdown tables. A figure that a side lacks is left blank."""

import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping

from comparison.record import SIDES, Record
from comparison.suites import CURVE, HOST_BYTES_OVER_WEIGHTS, IDLE_TARGET, START_TARGETS, Suite

Cells = list[str]


def print_comparison(records: Mapping[str, Record], suite: Suite, dtype: str) -> None:
    """`records` has Shardline and vLLM, even if they are empty."""
    names = [SIDES[side] for side in records]
    for name, record in zip(names, records.values(), strict=True):
        if record.detail:
            print(
                f"{name}: {record.detail}"
                + (f", on {record.gpu}" if record.gpu and record.gpu not in record.detail else "")
            )
    if len({record.gpu for record in records.values()} - {None}) > 1:
        print("The sides ran on different GPUs, so their ratios mislead.")
    print_table(["Output tok/s", *names, "Ratio", "Target"], _throughput(records, suite, dtype))
    print_table(["", *names, "Ratio", "Target"], _costs(records, suite))


def print_table(header: Cells, rows: Iterable[Cells]) -> None:
    print()
    for cells in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(cells)} |")


def verdict(figure: float | None, target: float | None, form: str, is_ceiling: bool = False) -> str:
    if target is None:
        return ""
    aim = ("at most " if is_ceiling else "") + form.format(target)
    if figure is None:
        return aim
    return f"{aim}: {'met' if (figure <= target if is_ceiling else figure >= target) else 'missed'}"


def _throughput(records: Mapping[str, Record], suite: Suite, dtype: str) -> Iterator[Cells]:
    targets = {str(row.batch): row.targets.get(dtype) for row in suite.rows}
    others = dict.fromkeys(batch for record in records.values() for batch in record.runs if batch not in targets)
    curve = [batch for batch in map(str, CURVE) if batch in others]

    def row(batch: str) -> tuple[Cells, float | None]:
        speeds = {side: record.tokens_per_second(batch) for side, record in records.items()}
        ratio = _ratio(speeds)
        cells = [batch, *(show(speed, "{:,.0f}") for speed in speeds.values()), show(ratio, "{:.3f}")]
        return [*cells, verdict(ratio, targets.get(batch), "{:.2f}")], ratio

    rows, ratios = zip(*map(row, targets), strict=True)
    yield from rows
    if None not in ratios:
        mean = statistics.geometric_mean(ratios)
        yield [
            "Geometric mean",
            *[""] * len(records),
            f"{mean:.3f}",
            verdict(mean, suite.mean_targets.get(dtype), "{:.2f}"),
        ]
    yield from (row(batch)[0] for batch in dict.fromkeys([*curve, *others]))


def _costs(records: Mapping[str, Record], suite: Suite) -> Iterator[Cells]:
    def row(label: str, form: str, read: Callable[[Record], float | None], target: str = "") -> Cells:
        figures = {side: read(record) for side, record in records.items()}
        return [label, *(show(figure, form) for figure in figures.values()), show(_ratio(figures), "{:.2f}"), target]

    ours = records["shardline"]
    for state in START_TARGETS:  # Their targets count Ray, so over_http.py judges them.
        label = f"Launch to first token, in process, {state} caches"
        yield row(label, "{:.1f} s", lambda record, state=state: record.first_token_seconds.get(state))
    yield row("Share of the GPU's memory", "{:.2f}", lambda record: record.memory_fraction)
    yield row("Tokens in the KV cache", "{:,}", lambda record: record.kv_tokens)
    limit = ours.weight_bytes and (ours.weight_bytes + HOST_BYTES_OVER_WEIGHTS) / 1e9
    target = verdict(ours.peak_host_bytes / 1e9, limit, "{:.1f} GB", is_ceiling=True)
    yield row("Peak host memory", "{:.1f} GB", lambda record: record.peak_host_bytes / 1e9 or None, target)
    for batch in (str(each.batch) for each in suite.rows):
        if any(_idle(record, batch) is not None for record in records.values()):
            shares = [show(_idle(record, batch), "{:.1%}") for record in records.values()]
            target = verdict(_idle(ours, batch), IDLE_TARGET, "{:.0%}", is_ceiling=True)
            yield [f"GPU idle by NVML, {batch}", *shares, "", target]


def _idle(record: Record, batch: str) -> float | None:
    shares = [run.gpu_idle for run in record.runs.get(batch, []) if run.gpu_idle is not None]
    return statistics.median(shares) if shares else None


def _ratio(figures: Mapping[str, float | None]) -> float | None:
    ours, theirs = figures["shardline"], figures["vllm"]
    return ours / theirs if ours and theirs else None


def show(figure: float | None, form: str) -> str:
    return "" if figure is None else form.format(figure)
