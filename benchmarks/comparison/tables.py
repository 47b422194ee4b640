"""The comparison as Markdown tables. A figure that a side lacks is left blank, and a ratio is ours over vLLM's."""

from collections.abc import Iterable, Iterator
from operator import attrgetter

from comparison.limit import limit_tokens_per_second
from comparison.record import SIDES, Logprobs, Record
from shardline.cluster.bench.workload import Workload
from shardline.models.config import ModelConfig

Cells = list[str]
COLUMNS = [*SIDES.values(), "Ratio"]
LATENCIES = {
    "first token p50": "first_token_ms.p50",
    "first token p99": "first_token_ms.p99",
    "gap p50": "gap_ms.p50",
    "gap p99": "gap_ms.p99",
}
STEP_COSTS = {"in the rank": "rank_ms", "in all processes": "server_ms"}
COMPARED_TOKENS = 5


def print_table(header: Cells, rows: Iterable[Cells]) -> None:
    print()
    for cells in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(cells)} |")


def print_comparison(ours: Record, theirs: Record, config: ModelConfig, is_fp8: bool) -> None:
    for name, record in zip(SIDES.values(), (ours, theirs), strict=True):
        for setup in record.setups:
            print(f"{name}: {setup}")
    if theirs.kernels:
        print(f"vLLM's kernels: {'; '.join(theirs.kernels)}")
    for load, run in (theirs.rows | theirs.poisson).items():
        if run.late_compilations:
            print(f"vLLM compiled or loaded kernels during {load}: {', '.join(run.late_compilations)}")
    shares = [f"{name}'s share of an H100's limit" for name in SIDES.values()]
    print_table(["Output tok/s", *COLUMNS, *shares], _throughput(ours, theirs, config, is_fp8))
    if theirs.poisson or ours.poisson:
        print_table(["Poisson arrivals, ms", *COLUMNS], _latencies(ours, theirs))
    print_table(["", *COLUMNS], _other_figures(ours, theirs))


def logprob_difference(ours: Logprobs, theirs: Logprobs) -> float:
    """Returns the largest difference on either side's likeliest tokens, until the sides choose different ones.

    A token that the other side does not list is no likelier there than the last one that it does.
    """
    differences = []
    for position, tops in enumerate(zip(ours.top_logprobs, theirs.top_logprobs, strict=True)):
        for one, other in (tops, tops[::-1]):
            likeliest = sorted(one, key=one.__getitem__)[-COMPARED_TOKENS:]
            differences += [abs(one[token] - other.get(token, min(other.values()))) for token in likeliest]
        if ours.tokens[position] != theirs.tokens[position]:
            break
    return max(differences)


def _throughput(ours: Record, theirs: Record, config: ModelConfig, is_fp8: bool) -> Iterator[Cells]:
    for row in theirs.rows | ours.rows:
        speeds = [side.rows[row].tokens_per_second if row in side.rows else None for side in (ours, theirs)]
        limit = limit_tokens_per_second(config, Workload.parse(row), is_fp8)
        yield [*_compared(row, "{:,.1f}", *speeds), *(f"{speed / limit:.0%}" if speed else "" for speed in speeds)]


def _latencies(ours: Record, theirs: Record) -> Iterator[Cells]:
    for load in theirs.poisson | ours.poisson:
        runs = [side.poisson.get(load) for side in (ours, theirs)]
        for label, field in LATENCIES.items():
            figures = [attrgetter(field)(run) if run and run.gap_ms else None for run in runs]
            yield _compared(f"{load}: {label}", "{:,.1f}", *figures)


def _other_figures(*sides: Record) -> Iterator[Cells]:
    capacities = [side.capacity and side.capacity.requests_per_second for side in sides]
    yield _compared("Capacity, requests a second", "{:.1f}", *capacities)
    for state in ("cold", "warm"):
        seconds = [side.start_seconds.get(state) for side in sides]
        yield _compared(f"Launch to first token, {state} caches", "{:.1f} s", *seconds)
    for kind in ("private", "resident"):
        gigabytes = [getattr(side.host_memory, kind) / 1e9 for side in sides]
        yield _compared(f"Host memory of the largest process, {kind}", "{:.1f} GB", *gigabytes)
    for label, field in STEP_COSTS.items():
        costs = [side.step_cost and getattr(side.step_cost, field) for side in sides]
        yield _compared(f"Processor time for a step of one request, {label}", "{:.2f} ms", *costs)


def _compared(label: str, form: str, ours: float | None, theirs: float | None) -> Cells:
    figures = [form.format(figure) if figure else "" for figure in (ours, theirs)]
    return [label, *figures, f"{ours / theirs:.2f}" if ours and theirs else ""]
