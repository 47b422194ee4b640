"""Where the GPU's time goes in a workload, by kernel, and at what power and clock.

    python benchmarks/gpu_profile.py [WORKLOAD ...] [--model FOLDER] [--fp8]

The weights are random. It needs a CUDA build of torch for its profiler, and nvidia-ml-py.
"""

import argparse
import statistics
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from threading import Event, Thread

import torch
from comparison.tables import print_table

from shardline.cluster.bench.in_process import Driver
from shardline.cluster.bench.workload import Workload
from shardline.models.sharding import RankMapping
from shardline.workers.engine.rank import Rank
from shardline.workers.settings import RankPlacement, ReplicaSettings

IDLE = "(idle)"
LEAST_SHARE = 0.003


@contextmanager
def watching_power() -> Iterator[None]:
    def watch() -> None:
        while not is_over.wait(0.1):
            readings.append((torch.cuda.power_draw() / 1000, torch.cuda.clock_rate()))

    readings: list[tuple[float, int]] = []
    is_over = Event()
    (watcher := Thread(target=watch, daemon=True)).start()
    yield
    is_over.set()
    watcher.join()
    if readings:
        watts, megahertz = map(statistics.median, zip(*readings, strict=True))
        print(f"{watts:.0f} W at {megahertz:.0f} MHz")


def by_kernel(profile: torch.profiler.profile) -> tuple[Counter[str], Counter[str]]:
    """Returns the seconds and the launches. Where two kernels overlap, the time is that of the one that ends first."""
    events = (each for each in profile.profiler.kineto_results.events() if each.device_type().name == "CUDA")
    spans = sorted((each.end_ns(), each.start_ns(), each.name()) for each in events)
    seconds, launches, reached = Counter[str](), Counter[str](), spans[0][1]
    for end, start, name in spans:
        kernel = "cuBLASLt" if "nvjet" in name or "xmma" in name else name[:40]
        seconds[kernel] += (end - max(start, reached)) / 1e9
        seconds[IDLE] += max(start - reached, 0) / 1e9
        launches.update((kernel, IDLE) if start > reached else (kernel,))
        reached = end
    return seconds, launches


@contextmanager
def profiled(title: str) -> Iterator[None]:
    """Prints a table of the kernels that ran meanwhile."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile, watching_power():
        yield
    seconds, launches = by_kernel(profile)
    print(f"\n{title}: {(total := sum(seconds.values())):.3f} s")
    print_table(
        ["Kernel", "Share", "Launches", "µs each"],
        (
            [kernel, f"{each / total:.1%}", f"{launches[kernel]:,}", f"{1e6 * each / launches[kernel]:.1f}"]
            for kernel, each in seconds.most_common()
            if each > LEAST_SHARE * total
        ),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", type=Workload.parse, default=[Workload.parse("2048x128/128")])
    parser.add_argument("--model", type=Path, default=Path(__file__).with_name("llama-3.1-8b"))
    parser.add_argument("--fp8", action="store_true", help="for the layers and the cache")
    options = parser.parse_args()
    longest = max(each.input_tokens + each.output_tokens for each in options.workloads)
    settings = ReplicaSettings(str(options.model.resolve()), "cuda", random_weights=True, max_seq_len=longest)
    settings = replace(settings, quantization="fp8", kv_dtype="fp8") if options.fp8 else settings
    torch.cuda.synchronize()
    with closing(Rank(settings, RankMapping(settings.layout, 0), RankPlacement(), lambda _: None)) as rank:
        driver = Driver(rank, settings.open_checkpoint())
        driver.run(options.workloads[0].warm_up())
        for workload in options.workloads:
            with profiled(str(workload)):
                driver.run(workload)


if __name__ == "__main__":
    main()
