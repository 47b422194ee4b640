"""What `shardline serve` prints: progress and warnings on stderr, and on stdout how to reach the server."""

import json
import shlex
import sys
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from shardline.cluster.api.text_model import load_text_model
from shardline.cluster.launch.endpoint import Endpoint
from shardline.cluster.topology.spec import ModelSpec, Topology
from shardline.models.hub import open_checkpoint

if TYPE_CHECKING:
    from shardline.cluster.control.table import ReplicaEntry, RoutingTable
    from shardline.cluster.precheck.report import PairReport


def say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def warn(line: str) -> None:
    say(f"Warning: {line}")


class News:
    """Tells of each change in a replica once."""

    def __init__(self) -> None:
        self._told: dict[str, str] = {}

    def of_start(self, entry: "ReplicaEntry") -> None:
        self._tell(entry, "ready" if entry.state == "ready" else entry.progress)

    def of_recovery(self, entry: "ReplicaEntry") -> None:
        if entry.error:
            self._tell(entry, "ready" if entry.state == "ready" else f"rebuild {entry.restarts}. {entry.error}")

    def of_pairs(self, model: str, reports: Iterable["PairReport"]) -> None:
        """The start has told of the first verdicts."""
        for report in reports:
            pair = f"{model}/{report.prefill}/{report.decode}"
            if self._told.setdefault(pair, str(report)) != str(report):
                self._told[pair] = str(report)
                say(f"{model}: precheck {report}")

    def _tell(self, entry: "ReplicaEntry", line: str) -> None:
        replica = f"{entry.plan.model} ({entry.plan.name})"
        if self._told.get(replica) != line:
            self._told[replica] = line
            say(f"{replica}: {line}")


def announce(topology: Topology, tables: Mapping[str, "RoutingTable"], endpoint: Endpoint, has_key: bool) -> None:
    lines = ["", f"Serving at {endpoint.url}/v1"]
    for model in topology.models:
        lines += _describe(model, tables[model.name])
    print(*lines, "", _curl(topology.models[0], endpoint, has_key), "", sep="\n", flush=True)


def _describe(model: ModelSpec, table: "RoutingTable") -> list[str]:
    lines = []
    reports = {entry.plan.role: entry.report for entry in table.replicas if entry.report}
    for role, report in reports.items():
        pool = model.pools()[role]
        lines.append(
            f"  {model.name}: {report.backend} backend ({report.detail}), "
            f"{pool.replicas} x {role} with tp={pool.tp} pp={pool.pp}, "
            f"{report.num_blocks * model.kv_cache.block_size:,} tokens of KV each"
        )
    lines += [f"    precheck {report}" for report in table.pairs]
    positions = open_checkpoint(model.checkpoint, model.revision).config.max_positions
    if model.max_seq_len is None and table.max_seq_len != positions:
        lines.append(f"    max_seq_len is cut from the model's {positions} to {table.max_seq_len}, which is what fits.")
    return lines


def _curl(model: ModelSpec, endpoint: Endpoint, has_key: bool) -> str:
    """The key itself stays out of terminals and logs."""
    question: dict[str, object]
    route, question = "completions", {"prompt": "The capital of France is"}
    if load_text_model(open_checkpoint(model.checkpoint, model.revision), model.chat_overrides).template:
        route, question = "chat/completions", {"messages": [{"role": "user", "content": "Hello!"}]}
    body = json.dumps({"model": model.name, **question, "max_tokens": 32})
    key = ' -H "Authorization: Bearer $API_KEY"' if has_key else ""
    url = f"{endpoint.url}/v1/{route}"
    return f"curl {shlex.quote(url)}{key} -H 'Content-Type: application/json' -d {shlex.quote(body)}"
