"""Starts a model's replicas where they would serve, without its weights, and checks what they compute and send."""

import asyncio
import secrets
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
from ray.exceptions import RayError

from shardline.cluster.control import placement
from shardline.cluster.control.plan import ReplicaPlan, plan_replicas
from shardline.cluster.control.replica import Replica
from shardline.cluster.doctor.generated_model import (
    CONTEXT,
    STEP_TOKENS,
    TOLERANCE,
    Scores,
    question,
    score_on_one_rank,
)
from shardline.cluster.doctor.report import DoctorReport, Finding, ReplicaSpeeds
from shardline.cluster.launch.console import say
from shardline.cluster.launch.precheck_run import precheck_model
from shardline.cluster.precheck.report import PairReport
from shardline.cluster.topology.kv_cache import KvCache
from shardline.cluster.topology.spec import POOL_KEYS, ModelSpec
from shardline.models.errors import ShardlineError
from shardline.workers.actor.output_router import first_request_id
from shardline.workers.actor.poll_answer import unpack_answer
from shardline.workers.backends.collective_timing import CollectiveSpeeds
from shardline.workers.settings import Device

TRIAL_SECONDS = 900.0
"""A first start on a GPU compiles kernels, and may build and time engines."""
ROOM_FIX = "Stop what holds the room, since the doctor needs as much as the model would, or change the layout."
RANK_FIX = "Read that rank's log. On GPUs, NCCL_DEBUG=INFO in Ray's environment makes NCCL explain itself there."
WRONG_RESULT_FIX = "Do not serve here. On GPUs, try NCCL_P2P_DISABLE=1, and test the cards with `dcgmi diag`."
PRECHECK_FIXES = {
    "INCOMPATIBLE": "Give both pools the same checkpoint and libraries, and a transport that joins their nodes.",
    "SLOW": "Use a faster link or transport, or lower transfer.min_bandwidth_gbps.",
    "MISMATCH": "Do not use this path, as it corrupts KV. Try another transfer.transport.",
}
TRANSFER_FIX = "Check the link between these replicas' nodes, or try another transfer.transport."


def check_layouts(report: DoctorReport, model: ModelSpec, device: Device, generated: Path) -> None:
    """Runs the generated model on each of the model's replicas. Every node must have its checkpoint."""
    plans = plan_replicas(alias := _stand_in(model, generated), device)
    try:
        placement.reserve_all(plans)
    except ShardlineError as error:
        report.checks.append(Finding("placement", model.name, "FAIL", str(error), ROOM_FIX))
    else:
        asyncio.run(_check_replicas(report, model.name, plans, score_on_one_rank(generated)))
    finally:
        placement.release(alias.name)


def check_kv_paths(report: DoctorReport, model: ModelSpec, device: Device) -> None:
    """Runs the precheck, on KV pools of the real model's shape. With random weights, no weight file is opened."""
    try:
        pairs = precheck_model(model.model_copy(update={"weights": "random", "adapters": ()}), device)
    except ShardlineError as error:
        report.checks.append(Finding("precheck", model.name, "FAIL", str(error), RANK_FIX))
    else:
        report.checks += [judge_pair(model.name, pair) for pair in pairs]


def judge_pair(model: str, pair: PairReport) -> Finding:
    finding = partial(Finding, "precheck", f"{model} ({pair.prefill} -> {pair.decode})")
    if pair.verdict != "PASS":
        return finding("FAIL", f"{pair.verdict}. {pair.detail}", PRECHECK_FIXES.get(pair.verdict, TRANSFER_FIX))
    speed = f"KV arrives unchanged by {pair.transport}, at {pair.bandwidth_gbps:,.1f} Gbit/s"
    if pair.detail:
        fix = "Put both pools on one node, or give their nodes RDMA."
        return finding("WARN", f"{speed}. {pair.detail.removeprefix('Warning: ')}", fix)
    return finding("PASS", speed)


def _stand_in(model: ModelSpec, generated: Path) -> ModelSpec:
    """Returns the generated model in the real one's pools, named apart from any that is serving on the cluster.

    It has no latent cache, so its attention is split by head. Data-parallel attention uses the same collectives.
    """
    small = {"max_step_tokens": STEP_TOKENS, "max_running": 16, "data_parallel_attention": False}
    pools = {POOL_KEYS[role]: pool.model_copy(update=small) for role, pool in model.pools().items()}
    name, cache = f"{model.name} (doctor {secrets.token_hex(3)})", KvCache(max_tokens=4 * CONTEXT)
    return ModelSpec.model_validate({"name": name, "checkpoint": str(generated), "kv_cache": cache, **pools})


async def _check_replicas(report: DoctorReport, model: str, plans: Sequence[ReplicaPlan], expected: Scores) -> None:
    # One replica is timed at a time, so that they do not share the links that are being measured.
    connected = [plan for plan in plans if plan.settings.layout.size == 1 or await _time(report, model, plan)]
    if connected:
        say(f"Running a generated model in the layout of {model}")
        report.checks += await asyncio.gather(*(_compare(model, plan, expected) for plan in connected))


async def _time(report: DoctorReport, model: str, plan: ReplicaPlan) -> bool:
    """Times a replica's collectives, and returns whether they work."""
    finding, replica = partial(Finding, "collectives", f"{model} ({plan.name})"), Replica(plan)
    say(f"Timing the collectives of {model} ({plan.name})")
    try:
        await replica.place()
        speeds = await replica.time_collectives()
    except ShardlineError as error:
        report.checks.append(finding("FAIL", str(error), RANK_FIX))
        return False
    finally:
        await replica.end()
    settings, layout = plan.settings, plan.settings.layout
    report.collectives.append(
        ReplicaSpeeds(
            model, plan.name, settings.device, layout.tp, layout.pp, settings.gpus_per_rank, _nodes(replica), speeds
        )
    )
    report.checks.append(finding("PASS", _describe(speeds)))
    return True


def _describe(speeds: CollectiveSpeeds) -> str:
    parts = []
    if speeds.all_reduce_us:
        parts.append(f"all-reduces take {speeds.all_reduce_us:,.0f} µs and reach {speeds.all_reduce_gbps:,.1f} Gbit/s")
    if speeds.send_gbps:
        parts.append(f"stages send {speeds.send_gbps:,.1f} Gbit/s a rank")
    text = "; ".join(parts)
    return text[0].upper() + text[1:]


async def _compare(model: str, plan: ReplicaPlan, expected: Scores) -> Finding:
    finding, replica = partial(Finding, "model", f"{model} ({plan.name})"), Replica(plan)
    try:
        async with asyncio.timeout(TRIAL_SECONDS):
            error = (await _score(replica)).error(expected)
    except (ShardlineError, RayError) as failure:
        return finding("FAIL", str(failure), RANK_FIX)
    except TimeoutError:
        logs = "".join(f"\nThe log of rank 0 is {rank.log_path} on {rank.address}." for rank in replica.ranks[:1])
        return finding("FAIL", f"The replica gave no answer in {TRIAL_SECONDS:.0f} s.{logs}", RANK_FIX)
    layout, tolerance = plan.settings.layout, TOLERANCE[plan.settings.device]
    detail = f"tp={layout.tp} pp={layout.pp} on {', '.join(_nodes(replica))} differs from one rank by {error:.1e}"
    if error <= tolerance:
        return finding("PASS", detail)
    return finding("FAIL", f"{detail}, and rounding explains {tolerance:g} at most.", WRONG_RESULT_FIX)


async def _score(replica: Replica) -> Scores:
    """Starts the replica, and asks it the question as a gateway would."""
    await replica.place()
    await replica.start()
    await replica.wait_until_ready(lambda _: None)
    leader, scores, cursor = replica.shards[0], Scores(), 0
    session, _ = await leader.open_session.remote()
    await leader.send.remote(session, [question(first_request_id(session))], np.empty(0, np.uint32), [])
    while not scores.is_complete:
        try:
            result, _ = unpack_answer(await leader.poll.remote(session, cursor))
        finally:
            await replica.check()  # It names the rank and the cause, which a failed poll does not.
        scores.take(result.output)
        cursor = result.cursor
    return scores


def _nodes(replica: Replica) -> list[str]:
    return list(dict.fromkeys(rank.address for rank in replica.ranks))
