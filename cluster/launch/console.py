"""What `shardline serve` prints: progress and warnings on stderr, and on stdout how to reach the server."""

import json
import shlex
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING

from shardline.cluster.api.params.text_model import load_text_model
from shardline.cluster.control.plan import ReplicaPlan
from shardline.cluster.control.stored_files import open_current
from shardline.cluster.endpoint import Endpoint
from shardline.cluster.topology.spec import ModelSpec, Topology
from shardline.models.checkpoint.pooling import usual_length

if TYPE_CHECKING:
    from shardline.cluster.control.table import ReplicaEntry, RoutingTable


def say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def warn(line: str) -> None:
    say(f"Warning: {line}")


class ProgressPrinter:
    """Prints each change in one model's replicas and pairs once."""

    def __init__(self) -> None:
        self._replicas: dict[ReplicaPlan, str] = {}
        self._pairs: dict[tuple[str, str], str] = {}
        self._has_started = False

    def tell(self, model: str, table: "RoutingTable") -> None:
        for plan in self._replicas.keys() - {entry.plan for entry in table.replicas}:
            del self._replicas[plan]
            say(f"{model} ({plan.name}): removed")
        is_settled = table.rollout is not None and table.rollout.is_over
        for entry in table.replicas:
            # A new controller lists the replicas that it has yet to adopt as just starting.
            if (line := _state_of(entry, is_settled)) not in ("starting", self._replicas.get(entry.plan)):
                self._replicas[entry.plan] = line
                say(f"{model} ({entry.plan.name}): {line}")
        for report in table.pairs:
            if self._pairs.get(pair := (report.prefill, report.decode)) != str(report):
                self._pairs[pair] = str(report)
                if self._has_started:  # The first verdicts are announced together.
                    say(f"{model}: precheck {report}")
        self._has_started = table.rollout is not None and table.rollout.state != "starting"


def _state_of(entry: "ReplicaEntry", is_settled: bool) -> str:
    """Return a replica's state as it is printed. An error that ends a start or a rollout is printed at that end."""
    if entry.is_draining:
        return "draining"
    if entry.state == "restarting" or (entry.state == "failed" and is_settled):
        return f"rebuild {entry.restarts}. {entry.error}"
    return entry.progress if entry.state == "starting" else entry.state


def announce(topology: Topology, tables: Mapping[str, "RoutingTable"], endpoint: Endpoint, has_key: bool) -> None:
    lines = ["", f"Serving at {endpoint.url}/v1"]
    for model in topology.models:
        lines += _describe(model, tables[model.name])
    print(*lines, "", _curl(topology.models[0], endpoint, has_key), "", sep="\n", flush=True)


def _describe(model: ModelSpec, table: "RoutingTable") -> list[str]:
    lines, checkpoint = [], model.open_checkpoint()
    reports = {entry.plan.role: entry.report for entry in table.replicas if entry.report}
    for role, report in reports.items():
        pool = model.pools()[role]
        size = (
            pool.min_replicas
            if pool.min_replicas == pool.max_replicas
            else f"{pool.min_replicas} to {pool.max_replicas}"
        )
        room = f"{report.num_blocks * model.kv_cache.block_size:,} tokens of KV each"
        if checkpoint.config.task != "generate":
            room = f"texts of up to {report.max_seq_len:,} tokens"
        lines.append(
            f"  {model.name}: {report.backend} backend ({report.detail}), "
            f"{size} x {role} with tp={pool.tp} pp={pool.pp}, {room}"
        )
    lines += [f"    {note}" for note in checkpoint.notes]
    lines += [f"    precheck {report}" for report in table.pairs]
    positions = usual_length(checkpoint)
    if model.max_seq_len is None and table.max_seq_len != positions:
        lines.append(f"    max_seq_len is cut from the model's {positions} to {table.max_seq_len}, which is what fits.")
    return lines


def _first_question(model: ModelSpec) -> tuple[str, dict[str, object]]:
    checkpoint = open_current(model)
    if checkpoint.config.task == "embed":
        return "embeddings", {"input": "Hello!"}
    if checkpoint.config.task == "classify":
        return "rerank", {"query": "The capital of France", "documents": ["Paris", "Rome"]}
    if load_text_model(checkpoint, model.chat_overrides).template:
        return "chat/completions", {"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 32}
    return "completions", {"prompt": "The capital of France is", "max_tokens": 32}


def _curl(model: ModelSpec, endpoint: Endpoint, has_key: bool) -> str:
    """Return a curl command that tries the model. The key itself stays out of terminals and logs."""
    key = ' -H "Authorization: Bearer $API_KEY"' if has_key else ""
    if open_current(model).config.served_task == "transcribe":
        url, field = f"{endpoint.url}/v1/audio/transcriptions", f"model={model.name}"
        return f"curl {shlex.quote(url)}{key} -F {shlex.quote(field)} -F file=@recording.mp3"
    route, question = _first_question(model)
    body = json.dumps({"model": model.name, **question})
    url = f"{endpoint.url}/v1/{route}"
    return f"curl {shlex.quote(url)}{key} -H 'Content-Type: application/json' -d {shlex.quote(body)}"
