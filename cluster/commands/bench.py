"""`shardline bench`: throughput and latency of an engine in this process, or of any OpenAI server."""

import json
import sys
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from shardline.cluster.commands.options import KvDtype, MaxSeqLen, Quantization
from shardline.models.errors import InputError

if TYPE_CHECKING:
    from shardline.cluster.bench.workload import Workload
    from shardline.workers.settings import ReplicaSettings

DEFAULT_WORKLOAD = "8x128/128"


def bench(
    target: Annotated[
        str | None, Argument(metavar="[TARGET]", help="A Hub id, a checkpoint folder or a topology file of one rank.")
    ] = None,
    workload: Annotated[
        list[str] | None, Option(help=f"REQUESTSxINPUT/OUTPUT, in tokens. Repeatable.  [default: {DEFAULT_WORKLOAD}]")
    ] = None,
    concurrency: Annotated[int | None, Option(min=1, help="Requests under way at one time.  [default: all]")] = None,
    temperature: Annotated[float | None, Option(help="Sample instead of decoding greedily.")] = None,
    top_p: Annotated[
        float | None, Option(help="Sample from this much probability, by default at temperature 1.")
    ] = None,
    json_schema: Annotated[
        str | None, Option(metavar="builtin|FILE", help="Make answers follow a JSON Schema. They may then end early.")
    ] = None,
    random_weights: Annotated[bool, Option("--random-weights", help="Make weights from config.json alone.")] = False,
    device: Annotated[str | None, Option(help="auto, cuda or cpu.")] = None,
    dtype: Annotated[Literal["bfloat16", "float16", "float32"] | None, Option(help="What to compute in.")] = None,
    quantization: Quantization = None,
    kv_dtype: KvDtype = None,
    max_seq_len: MaxSeqLen = None,
    max_step_tokens: Annotated[int | None, Option(min=1, help="Tokens that the engine computes in one step.")] = None,
    max_running: Annotated[int | None, Option(min=1, help="Requests that the engine runs at one time.")] = None,
    url: Annotated[str | None, Option(help="Measure this OpenAI server instead of a TARGET.")] = None,
    model: Annotated[str | None, Option(help="With --url: the model, if it serves several.")] = None,
    api_key: Annotated[str | None, Option(help="With --url: its key.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Measure output tokens per second, time to first token and the time between tokens."""
    workloads = _workloads(workload or [DEFAULT_WORKLOAD], concurrency, temperature, top_p, json_schema)
    if target is not None and url is None:
        from shardline.cluster.bench.in_process import bench_in_process

        _refuse_flags("--url", model=model, api_key=api_key)
        settings = _settings(
            target, device=device, quantization=quantization, kv_dtype=kv_dtype, max_seq_len=max_seq_len
        )
        settings = replace(
            settings,
            random_weights=random_weights or settings.random_weights,
            dtype=dtype or settings.dtype,
            max_step_tokens=max_step_tokens or settings.max_step_tokens,
            max_running=max_running or settings.max_running,
        )
        report = bench_in_process(settings, workloads, _progress)
    elif url is not None and target is None:
        import asyncio

        from shardline.cluster.bench.over_http import bench_over_http

        _refuse_flags(
            "a TARGET",
            random_weights=random_weights or None,
            device=device,
            dtype=dtype,
            quantization=quantization,
            kv_dtype=kv_dtype,
            max_seq_len=max_seq_len,
            max_step_tokens=max_step_tokens,
            max_running=max_running,
        )
        report = asyncio.run(bench_over_http(url, model, api_key, workloads, _progress))
    else:
        raise InputError("Give either a TARGET to run in this process, or the --url of a server.")
    if as_json:
        print(json.dumps(asdict(report), indent=2))
    else:
        report.print()


def _workloads(
    texts: list[str], concurrency: int | None, temperature: float | None, top_p: float | None, json_schema: str | None
) -> "list[Workload]":
    from shardline.cluster.bench.workload import Workload, read_schema

    if temperature is None:
        temperature = 0.0 if top_p is None else 1.0
    if not 0 <= temperature <= 2:
        raise InputError(f"--temperature must be from 0 to 2, and is {temperature}.")
    if top_p is not None and not 0 < top_p <= 1:
        raise InputError(f"--top-p must be above 0 and at most 1, and is {top_p}.")
    schema = None if json_schema is None else read_schema(json_schema)
    return [
        replace(
            Workload.parse(text), concurrency=concurrency, temperature=temperature, top_p=top_p or 1.0, schema=schema
        )
        for text in texts
    ]


def _settings(target: str, **flags: Any) -> "ReplicaSettings":
    from shardline.cluster.topology.target import resolve_target
    from shardline.workers.backends.devices import choose_device

    models = resolve_target(target, **flags).models
    ranks = sum(pool.max_replicas * pool.layout.size for model in models for pool in model.pools().values())
    if ranks > 1:
        raise InputError(f"{target} has {ranks} ranks, and only one runs in process. Serve it, and measure its --url.")
    return models[0].replica_settings("worker", choose_device(models[0].device))


def _refuse_flags(needs: str, **flags: object) -> None:
    if given := [f"--{name.replace('_', '-')}" for name, value in flags.items() if value is not None]:
        raise InputError(f"{', '.join(given)} can only be used with {needs}.")


def _progress(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
