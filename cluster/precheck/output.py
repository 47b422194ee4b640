"""What `shardline precheck` prints: tables for people, and JSON for scripts."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from shardline.cluster.precheck.report import PairReport, overall
from shardline.cluster.topology.spec import ModelSpec
from shardline.workers.kv_transfer.routes import plan_routes


def print_reports(by_model: Mapping[str, Sequence[PairReport]], as_json: bool) -> None:
    if as_json:
        models = [
            {"name": name, "verdict": overall(reports), "pairs": [asdict(report) for report in reports]}
            for name, reports in by_model.items()
        ]
        verdict = overall(report for reports in by_model.values() for report in reports)
        print(json.dumps({"verdict": verdict, "models": models}, indent=2))
        return
    for name, reports in by_model.items():
        rows = [
            (
                each.prefill,
                each.decode,
                each.verdict,
                each.transport or "-",
                f"{each.bandwidth_gbps:,.1f}" if each.bandwidth_gbps else "-",
                f"{each.latency_ms:.1f}" if each.latency_ms else "-",
            )
            for each in reports
        ]
        _print_table(name, ("prefill", "decode", "verdict", "transport", "Gbit/s", "latency, ms"), rows)
        for report in reports:
            if report.detail:
                print(f"{report.prefill} -> {report.decode}: {report.detail}")


def print_routes(models: Sequence[ModelSpec], as_json: bool) -> None:
    described = [{"name": model.name, "routes": _routes(model)} for model in models]
    if as_json:
        print(json.dumps({"models": described}, indent=2))
        return
    for model in models:
        rows = [
            (str(each["prefill_rank"]), str(each["decode_rank"]), _span(each["layers"]), _span(each["kv_heads"]))
            for each in _routes(model)
        ]
        title = f"{model.name}: from each prefill replica to each decode replica"
        _print_table(title, ("prefill rank", "decode rank", "layers", "KV heads"), rows)


def _routes(model: ModelSpec) -> list[dict[str, Any]]:
    config, pools = model.open_with_speculation().config, model.pools()
    return [
        {
            "prefill_rank": route.source_rank,
            "decode_rank": route.target_rank,
            "layers": list(route.layers),
            "kv_heads": list(route.kv_heads),
        }
        for route in plan_routes(config, pools["prefill"].layout, pools["decode"].layout)
    ]


def _span(ids: list[int]) -> str:
    return str(ids[0]) if len(ids) == 1 else f"{ids[0]}-{ids[-1]}"


def _print_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(*columns, box=None)
    for row in rows:
        table.add_row(*row)
    Console().print(Text(title), table)
