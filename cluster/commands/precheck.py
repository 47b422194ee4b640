"""`shardline precheck`: prove every prefill-to-decode path of a topology, without loading weights."""

from typing import Annotated

from typer import Argument, Exit, Option

from shardline.cluster.commands.options import Device, KvDtype, Quantization
from shardline.models.errors import InputError


def precheck(
    target: Annotated[str, Argument(metavar="TARGET", help="A topology file with prefill and decode pools.")],
    device: Device = None,
    quantization: Quantization = None,
    kv_dtype: KvDtype = None,
    address: Annotated[str | None, Option(help="A Ray cluster to join, instead of starting a private one.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Start nothing, and list who sends what to whom.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Move known values over every KV path, and check that they arrive unchanged."""
    from shardline.cluster.launch.precheck_run import precheck_topology
    from shardline.cluster.precheck.output import print_reports, print_routes
    from shardline.cluster.topology.target import resolve_target

    topology = resolve_target(target, device=device, quantization=quantization, kv_dtype=kv_dtype)
    if not (models := tuple(model for model in topology.models if model.prefill)):
        raise InputError(f"{target} moves no KV. Give a topology file in which a model has prefill and decode pools.")
    if dry_run:
        print_routes(models, as_json)
        return
    by_model = precheck_topology(topology.model_copy(update={"models": models}), address)
    print_reports(by_model, as_json)
    if any(report.verdict != "PASS" for reports in by_model.values() for report in reports):
        raise Exit(1)
