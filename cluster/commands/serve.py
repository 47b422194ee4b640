"""`shardline serve`."""

import os
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option
from typer.core import TyperCommand

from shardline.cluster.commands.options import Device, KvDtype, MaxSeqLen, Pp, Quantization, Replicas, Tp
from shardline.cluster.commands.vllm_flags import Translation, translate
from shardline.models.errors import InputError, ShardlineError


class ServeCommand(TyperCommand):
    """Reads vLLM's flags first, and leaves their translation for `serve`."""

    allow_extra_args = True
    """They are refused below, since the usual error would quote them, and they may be keys."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        with_values = {name for param in self.params if not getattr(param, "is_flag", True) for name in param.opts}
        joined: list[str] = []
        for argument in args:
            if joined and joined[-1] in with_values:  # So that a key that begins with -q is no flag of vLLM's.
                joined[-1] += f"={argument}"
            else:
                name, *value = argument.partition("=")
                flag = name.replace("_", "-")
                joined.append("".join([flag, *value]) if flag in with_values else argument)
        ctx.obj = translation = translate(joined)
        if super().parse_args(ctx, translation.arguments):
            raise InputError("There is more than one TARGET. Each --api-key takes one key, so repeat it for several.")
        return []


def serve(
    context: Context,
    target: Annotated[str, Argument(help="A Hub id, a checkpoint folder, a bundle or a topology file.")],
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=1, max=65535, help="The port to listen on.")] = 8000,
    name: Annotated[str | None, Option(help="What clients send as `model`. By default, TARGET as typed.")] = None,
    tp: Tp = None,
    pp: Pp = None,
    replicas: Replicas = None,
    device: Device = None,
    quantization: Quantization = None,
    kv_dtype: KvDtype = None,
    max_seq_len: MaxSeqLen = None,
    api_key: Annotated[list[str] | None, Option(help="A key that clients must send. Repeat it for several.")] = None,
    api_key_env: Annotated[
        str | None, Option(help="A variable that holds such a key, which keeps it out of the list of processes.")
    ] = None,
    ssl_certfile: Annotated[Path | None, Option(help="A PEM certificate chain, to serve HTTPS.")] = None,
    ssl_keyfile: Annotated[Path | None, Option(help="Its private key, unless that is in the same file.")] = None,
    request_log: Annotated[Path | None, Option(help="A file that gets a line of JSON for each request.")] = None,
    address: Annotated[str | None, Option(help="A Ray cluster to join, instead of starting a private one.")] = None,
    detach: Annotated[bool, Option("--detach", help="With --address: return once serving, and go on serving.")] = False,
) -> None:
    """Serve models behind OpenAI's and Anthropic's APIs, until Ctrl-C.

    To apply a changed topology file, send SIGHUP. After --detach, run the same command again.

    The common flags of `vllm serve` work too, or name their equivalent.
    """
    from shardline.cluster.launch.signals import until_interrupted

    if detach and address is None:
        raise InputError("--detach needs --address, since a private cluster ends with the command.")
    if ssl_certfile and address is not None:
        raise InputError(
            "--ssl-certfile cannot be used with --address, where Serve's proxies listen. End TLS before them."
        )
    api_keys = frozenset([*(api_key or ()), *([] if api_key_env is None else [_key_in(api_key_env)])])
    with until_interrupted():
        from shardline.cluster.endpoint import Endpoint
        from shardline.cluster.launch.console import say
        from shardline.cluster.launch.server import run_server
        from shardline.cluster.tls import Certificate
        from shardline.cluster.topology.target import FlagSetting, is_topology_file, resolve_target

        translation: Translation = context.obj
        for note in translation.notes:
            say(note)
        settings = [FlagSetting(*each) for each in translation.settings]
        if request_log:
            settings.append(FlagSetting("--request-log", "request_log", str(request_log.absolute())))
        endpoint = Endpoint.resolve(host, port, Certificate.of_flags(ssl_certfile, ssl_keyfile))
        read = partial(
            resolve_target,
            target,
            name=name,
            tp=tp,
            pp=pp,
            replicas=replicas,
            device=device,
            quantization=quantization,
            kv_dtype=kv_dtype,
            max_seq_len=max_seq_len,
            settings=settings,
        )
        run_server(read, is_topology_file(target), endpoint, api_keys, address, detach)
        return
    if detach:
        raise ShardlineError("The start was interrupted, and nothing is left running.")


def _key_in(variable: str) -> str:
    if key := os.environ.get(variable, "").strip():
        return key
    raise InputError("The variable of --api-key-env is empty or not set. Give its name, with no $, and export it.")
