"""`shardline plan`: what a model or a topology would need, without loading weights."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from shardline.cluster.commands.options import KvDtype, MaxSeqLen, Pp, Quantization, Replicas, Tp
from shardline.models.errors import InputError

DEFAULT_GPU_TYPE = "H100"
DEFAULT_TOKENS = 1000


def plan(
    target: Annotated[str, Argument(metavar="TARGET", help="A Hub id, a checkpoint folder or a topology file.")],
    name: Annotated[str | None, Option(help="The served name.  [default: TARGET]")] = None,
    tp: Tp = None,
    pp: Pp = None,
    replicas: Replicas = None,
    device: Annotated[str | None, Option(help="auto, cuda or cpu. auto is planned as cuda.")] = None,
    quantization: Quantization = None,
    kv_dtype: KvDtype = None,
    max_seq_len: MaxSeqLen = None,
    gpu_type: Annotated[str, Option(help="H100, H200, B200, A100-80GB, A100-40GB, L40S or L4.")] = DEFAULT_GPU_TYPE,
    gpus: Annotated[int | None, Option(min=1, help="Rank the layouts for this many GPUs, and plan the best.")] = None,
    isl: Annotated[int | None, Option(min=1, help=f"A request's prompt tokens.  [default: {DEFAULT_TOKENS}]")] = None,
    osl: Annotated[int | None, Option(min=1, help=f"A request's answer tokens.  [default: {DEFAULT_TOKENS}]")] = None,
    measurements: Annotated[
        Path | None, Option(help="With --gpus: the output of `shardline doctor --json`, for the speeds of links.")
    ] = None,
    output: Annotated[Path | None, Option("--output", "-o", help="Write what was planned as a topology file.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show ranks, placement, memory and KV capacity, from config.json alone."""
    from shardline.cluster.doctor.measurements import read_measurements, with_measurements
    from shardline.cluster.planning.gpus import find_gpu_type
    from shardline.cluster.planning.report import make_plan
    from shardline.cluster.planning.search import search_layouts
    from shardline.cluster.planning.text import plan_lines, search_lines
    from shardline.cluster.topology.file import save_topology
    from shardline.cluster.topology.target import resolve_target

    if gpus is not None and (tp, pp, replicas) != (None, None, None):
        raise InputError("--gpus chooses tp, pp and replicas itself. Leave out either those or --gpus.")
    if measurements and gpus is None:
        raise InputError("--measurements changes the speeds that --gpus estimates. Add --gpus, or leave it out.")
    measured = read_measurements(measurements) if measurements else {}
    gpu = with_measurements(find_gpu_type(gpu_type), measured)
    topology = resolve_target(
        target,
        name=name,
        tp=tp,
        pp=pp,
        replicas=replicas,
        device=device,
        quantization=quantization,
        kv_dtype=kv_dtype,
        max_seq_len=max_seq_len,
    )
    isl, osl = isl or DEFAULT_TOKENS, osl or DEFAULT_TOKENS
    search, comment = None, "Written by shardline plan."
    if gpus is not None:
        search, topology = search_layouts(topology, gpu, gpus, isl, osl)
        comment = f"The best layout, by estimate, for {gpus} x {gpu.name}, {search.isl} tokens in and {search.osl} out."
    report = make_plan(topology, gpu, isl + osl)
    if as_json:
        print(json.dumps(asdict(report) | {"search": search and asdict(search), "measured": measured}, indent=2))
    else:
        if measured:
            print("Measured by the doctor:", ", ".join(f"{name} {value:,.1f}" for name, value in measured.items()))
        print(*(search_lines(search, gpu.name) if search else ()), *plan_lines(report), sep="\n")
    report.require_fit()
    if output:
        save_topology(topology, output, comment)
