"""How many long requests decode together on one GPU, beside what `shardline plan` predicts.

    python benchmarks/long_contexts.py [MODEL] [--workload 16x32000/768] [--gpu-type H100]

By default it runs Gemma-3-12B's shapes, with random weights. The answers must be long enough for the first request to
be decoding still when the last prompt has been computed.
"""

import argparse
from contextlib import closing
from pathlib import Path

from shardline.cluster.bench.in_process import Driver
from shardline.cluster.bench.workload import Workload
from shardline.cluster.planning.gpus import find_gpu_type
from shardline.cluster.planning.memory import ReplicaMemory
from shardline.models.hub import open_checkpoint
from shardline.models.sharding import RankMapping
from shardline.workers.engine.rank import Rank
from shardline.workers.requests import Output
from shardline.workers.settings import RankPlacement, ReplicaSettings


class CountingDriver(Driver):
    most_in_a_step = 0

    def _deliver(self, output: Output) -> None:
        self.most_in_a_step = max(self.most_in_a_step, len(output.request_ids))
        super()._deliver(output)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default=str(Path(__file__).with_name("gemma-3-12b")))
    parser.add_argument("--workload", type=Workload.parse, default=Workload(16, 32_000, 768))
    parser.add_argument("--gpu-type", default="H100")
    options = parser.parse_args()

    checkpoint, workload = open_checkpoint(options.model), options.workload
    settings = ReplicaSettings(options.model, "cuda", random_weights=True)
    planned = ReplicaMemory(checkpoint.config, settings, find_gpu_type(options.gpu_type))
    running = planned.num_running(workload.input_tokens + workload.output_tokens)
    print(f"plan: {planned.kv_tokens:,} tokens of KV, and {running} requests together", flush=True)
    with closing(Rank(settings, RankMapping(settings.layout, 0), RankPlacement(), lambda _: None)) as rank:
        print(f"rank: {rank.report.num_blocks * settings.block_size:,} tokens of KV; {rank.report.detail}", flush=True)
        seconds = (driver := CountingDriver(rank, checkpoint)).run(workload).seconds
        print(f"{workload}: {driver.most_in_a_step} together, {rank.load().preemptions} preemptions, {seconds:.1f} s")


if __name__ == "__main__":
    main()
