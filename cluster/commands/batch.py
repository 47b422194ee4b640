"""`shardline batch`: answers a file of requests in the format of OpenAI's Batch API."""

import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from shardline.cluster.commands.options import Device, KvDtype, MaxSeqLen, Pp, Quantization, Replicas, Tp
from shardline.models.errors import InputError, ShardlineError


def batch(
    input_file: Annotated[Path, Option("--input-file", "-i", help="A JSONL file with a request on each line.")],
    output_file: Annotated[Path, Option("--output-file", "-o", help="The JSONL file that gets a record for each.")],
    target: Annotated[
        str | None, Argument(metavar="[TARGET]", help="A Hub id, a checkpoint folder, a bundle or a topology file.")
    ] = None,
    url: Annotated[str | None, Option(help="Send the requests to this server, instead of starting a TARGET.")] = None,
    api_key: Annotated[str | None, Option(envvar="SHARDLINE_API_KEY", help="The key of the server at --url.")] = None,
    concurrency: Annotated[int, Option(min=1, help="Requests under way at one time.")] = 256,
    name: Annotated[str | None, Option(help="What the requests have as `model`. By default, TARGET as typed.")] = None,
    tp: Tp = None,
    pp: Pp = None,
    replicas: Replicas = None,
    device: Device = None,
    quantization: Quantization = None,
    kv_dtype: KvDtype = None,
    max_seq_len: MaxSeqLen = None,
) -> None:
    """Answer a file of requests in the format of OpenAI's Batch API.

    To resume after a stop or a kill, run the same command again. That also retries the requests that failed.
    """
    from shardline.cluster.launch.signals import until_interrupted

    flags: dict[str, Any] = {"name": name, "tp": tp, "pp": pp, "replicas": replicas, "device": device}
    flags |= {"quantization": quantization, "kv_dtype": kv_dtype, "max_seq_len": max_seq_len}
    if (target is None) == (url is None):
        raise InputError("Give either a TARGET to start, or the --url of a server.")
    if url is not None and (given := [f"--{flag}".replace("_", "-") for flag in flags if flags[flag] is not None]):
        raise InputError(f"{', '.join(given)} can only be used with a TARGET.")
    with until_interrupted():
        from shardline.cluster.batch.file_run import open_run
        from shardline.cluster.topology.target import resolve_target

        with open_run(input_file, output_file, concurrency) as run:
            num_earlier = len(run.output.answered)
            if num_earlier:
                _say(f"{output_file} already answers {num_earlier:,} of {run.num_lines:,} requests.")
            if num_earlier == run.num_lines:
                return
            if url is not None:
                run.on_server(url, api_key)
            elif target is not None:
                run.on_topology(resolve_target(target, **flags), _say)
        if run.ignored:
            _say(f"These fields were passed over: {', '.join(sorted(run.ignored))}.")
        if not run.output.answered:
            raise ShardlineError(f"Every request failed. {output_file} has the reasons.")
        _say(f"{len(run.output.answered):,} answered and {run.output.num_failed:,} failed, in {output_file}.")
        return
    raise ShardlineError("The batch was interrupted. Run the same command again to resume.")


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
