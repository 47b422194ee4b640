"""What LoRA adapters of rank 16 on every projection cost: the requests that use them, and those that do not.

    python benchmarks/adapters.py [MODEL] [--adapters 16] [--fp8] [--workload 256x1000/256 ...] [--device cuda]

The engine runs in this process, on random weights. A workload's requests take the adapters in turn.
"""

import argparse
import json
import tempfile
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from itertools import cycle
from pathlib import Path

import numpy as np
from comparison.tables import print_table
from safetensors.numpy import save_file

from shardline.cluster.bench.in_process import Driver
from shardline.cluster.bench.workload import Workload
from shardline.models.config import ModelConfig
from shardline.models.lora.peft import CONFIG_FILE, WEIGHTS_FILE, adaptable_shapes, content_digest
from shardline.models.sharding import RankMapping
from shardline.workers.engine.rank import Rank
from shardline.workers.requests import Request
from shardline.workers.settings import AdapterSettings, LoraSettings, RankPlacement, ReplicaSettings

RANK = 16
WORKLOADS = ["1x128/512", "32x128/256", "256x1000/256"]

Adapters = Sequence[AdapterSettings | None]


class AdapterDriver(Driver):
    adapters: Adapters

    def _make_requests(self, workload: Workload) -> list[Request]:
        requests = super()._make_requests(workload)
        return [replace(each, adapter=adapter) for each, adapter in zip(requests, cycle(self.adapters))]


def write_adapters(config: ModelConfig, count: int, folder: Path) -> list[AdapterSettings]:
    """They share one file of weights and differ in their scale, so each takes a slot and memory of its own."""
    random, tensors, adapters = np.random.default_rng(0), {}, []
    for name, (outputs, inputs) in adaptable_shapes(config).items():
        for half, shape in (("A", (RANK, inputs)), ("B", (outputs, RANK))):
            values = random.standard_normal(shape, np.float32) * np.float32(0.02)
            tensors[f"base_model.model.{name.removesuffix('.weight')}.lora_{half}.weight"] = values
    save_file(tensors, folder / WEIGHTS_FILE)
    for number in range(count):
        (own := folder / str(number)).mkdir()
        (own / CONFIG_FILE).write_text(json.dumps({"peft_type": "LORA", "r": RANK, "lora_alpha": RANK + number}))
        (own / WEIGHTS_FILE).hardlink_to(folder / WEIGHTS_FILE)
        adapters.append(AdapterSettings(own.name, str(own), digest=content_digest(own)))
    return adapters


def measure(settings: ReplicaSettings, workloads: list[Workload], *mixes: Adapters) -> list[list[float]]:
    """Returns tokens a second by workload, for each mix of adapters. The warm-up loads them all."""
    with closing(Rank(settings, RankMapping(settings.layout, 0), RankPlacement(), lambda _: None)) as rank:
        driver, columns = AdapterDriver(rank, settings.open_checkpoint()), []
        for driver.adapters in mixes:
            seconds = driver.run(replace(workloads[0].warm_up(), requests=len(driver.adapters))).seconds
            if any(driver.adapters):
                print(f"Loading an adapter takes {1000 * seconds / len(driver.adapters):,.0f} ms.")
            columns.append([driver.run(each).output_tokens_per_second for each in workloads])
        return columns


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default=str(Path(__file__).resolve().parent / "llama-3.1-8b"))
    parser.add_argument("--adapters", type=int, default=16)
    parser.add_argument("--fp8", action="store_true")
    parser.add_argument("--workload", action="append")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    asked = parser.parse_args()

    workloads, fp8 = [*map(Workload.parse, asked.workload or WORKLOADS)], "fp8" if asked.fp8 else None
    context = max(each.input_tokens + each.output_tokens for each in workloads)
    settings = ReplicaSettings(
        asked.model, asked.device, random_weights=True, quantization=fp8, kv_dtype=fp8, max_seq_len=context
    )
    [plain] = measure(settings, workloads, [None])
    with tempfile.TemporaryDirectory() as folder:
        adapters = write_adapters(settings.open_checkpoint().config, asked.adapters, Path(folder))
        base, adapted = measure(replace(settings, lora=LoraSettings(len(adapters))), workloads, [None], adapters)
    print_table(
        ["Workload", "Without lora", "The base model, with lora", f"{len(adapters)} adapters"],
        (
            [str(workload), f"{alone:,.0f}", *(f"{rate:,.0f} ({rate / alone:.1%})" for rate in others)]
            for workload, alone, *others in zip(workloads, plain, base, adapted, strict=True)
        ),
    )


if __name__ == "__main__":
    main()
