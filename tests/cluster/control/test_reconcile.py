"""The order in which replicas are started and retired, on a cluster that is only counted."""

import random
from collections import Counter
from pathlib import Path

import pytest

from shardline.cluster.control.plan import model_version, plan_pools, plan_replicas
from shardline.cluster.control.reconcile import reconcile
from shardline.cluster.control.state_store import DesiredState
from shardline.cluster.topology.spec import ModelSpec

BENCHMARKS = Path(__file__).parents[3] / "benchmarks"


def spec(checkpoint="old", **keys):
    return ModelSpec(name="m", checkpoint=checkpoint, **keys)


def workers(checkpoint, replicas, **pool):
    return spec(checkpoint, workers={"replicas": replicas, **pool})


def split(checkpoint, prefills, decodes):
    return spec(checkpoint, prefill={"replicas": prefills}, decode={"replicas": decodes})


def roll(before, after, room=99, seed=0):
    """Every state on the way. Between two decisions one replica, at random, gets a step further."""
    phases, chance = dict.fromkeys(plan_replicas(before, "cpu"), "serving"), random.Random(seed)
    wanted = {kind: after.pools()[role].replicas for role, kind in plan_pools(after, "cpu").items()}
    states, placed = [dict(phases)], set(phases)
    for _ in range(300):
        blockers = {plan: placed for plan, phase in phases.items() if phase == "roomless"}
        moves = reconcile(wanted, phases, blockers)
        assert not {plan.name for plan in moves.start} & {plan.name for plan in phases}
        phases |= dict.fromkeys(moves.retire, "draining") | dict.fromkeys(moves.start, "starting")
        for plan in [plan for plan in phases if plan not in placed and phases[plan] != "draining"]:
            phases[plan] = "starting" if len(placed) < room else "roomless"
            placed |= {plan} if phases[plan] == "starting" else set()
        states.append(dict(phases))
        if moving := [plan for plan, phase in phases.items() if phase in ("starting", "draining")]:
            if phases[plan := chance.choice(moving)] == "starting":
                phases[plan] = "serving"
            else:
                placed.discard(plan)
                del phases[plan]
                for waiting in [each for each in phases if phases[each] == "roomless"][:1]:
                    phases[waiting] = "starting"
        elif not (moves.start or moves.retire):
            break
    assert (Counter(plan.kind for plan in phases), set(phases.values())) == (wanted, {"serving"})
    return states


def decoders(state):
    return [plan for plan, phase in state.items() if phase == "serving" and plan.role != "prefill"]


def test_nothing_moves_when_nothing_differs():
    states = roll(split("old", 1, 2), split("old", 1, 2))
    assert all(state == states[0] for state in states)


@pytest.mark.parametrize(("before", "after"), [(2, 5), (5, 2)])
def test_a_resized_pool_keeps_its_replicas_and_changes_at_once(before, after):
    states = roll(workers("old", before), workers("old", after))
    kept = plan_replicas(workers("old", 2), "cpu")
    assert all(state[plan] == "serving" for state in states for plan in kept)
    assert sum(phase != "serving" for phase in states[1].values()) == 3


def test_a_change_in_one_pool_leaves_the_other_alone():
    states = roll(split("old", 2, 2), spec(prefill={"replicas": 2}, decode={"replicas": 2, "tp": 2}))
    assert all(phase == "serving" for state in states for plan, phase in state.items() if plan.role == "prefill")


def test_with_room_a_new_replica_serves_before_an_old_one_goes():
    states = roll(workers("old", 3), workers("new", 3))
    assert (min(len(decoders(state)) for state in states), max(map(len, states))) == (3, 4)


def test_without_room_one_old_replica_goes_first_each_time():
    assert min(len(decoders(state)) for state in roll(workers("old", 3), workers("new", 3), room=3)) == 2


@pytest.mark.parametrize(("prefills", "decodes"), [(1, 3), (3, 1), (2, 2)])
def test_every_decode_replica_has_a_prefill_replica_of_its_version_throughout(prefills, decodes):
    for state in roll(split("old", prefills, decodes), split("new", prefills, decodes)):
        versions = {plan.version for plan, phase in state.items() if plan.role == "prefill" and phase != "draining"}
        assert {plan.version for plan in decoders(state)} <= versions
        assert len(decoders(state)) >= decodes


def test_any_change_ends_as_asked_and_keeps_serving_where_it_can():
    chance = random.Random(0)

    def any_spec():
        checkpoint, first, second = chance.choice(["old", "new"]), chance.randint(1, 3), chance.randint(1, 3)
        return chance.choice([split(checkpoint, first, second), workers(checkpoint, first, tp=second)])

    for seed in range(60):
        before, after, spare = any_spec(), any_spec(), chance.choice([0, 1, 9])
        states = roll(before, after, spare + max(len(plan_replicas(each, "cpu")) for each in (before, after)), seed)
        if spare == 9 or min(len(decoders(states[0])), len(decoders(states[-1]))) > 1:
            assert all(map(decoders, states)), (before, after, spare)


@pytest.mark.parametrize(
    ("keys", "is_same"),
    [
        ({"workers": {"tp": 2, "replicas": 3}, "kv_cache": {"max_tokens": 64}, "speculation": {}}, True),
        ({"prefill": {}, "decode": {}, "chat_template": "/t.jinja"}, True),
        ({"speculation": {"method": "mtp"}}, False),
        ({"revision": "abc"}, False),
        ({"adapters": [{"name": "a", "checkpoint": "/a"}]}, False),
        ({"kv_cache": {"block_size": 32}}, False),
        ({"max_seq_len": 64}, False),
    ],
)
def test_a_version_is_what_a_request_cannot_move_across(keys, is_same):
    assert (model_version(spec(**keys), "cpu") == model_version(spec(), "cpu")) == is_same


@pytest.mark.parametrize(("name", "is_same"), [("llama-3.1-8b", True), ("qwen3.6-35b-a3b-fp8", False)])
def test_pools_that_exchange_states_agree_on_the_room_for_guesses(name, is_same):
    keys = {"name": "m", "checkpoint": str(BENCHMARKS / name), "weights": "random", "prefill": {}, "decode": {}}
    few, many = (DesiredState.as_stored(ModelSpec(**keys, speculation={"max_tokens": each}), "cpu") for each in (2, 3))
    assert (few.version == many.version) == (few.pools["prefill"] == many.pools["prefill"]) == is_same
    prefill, decode = (plan.settings.open_checkpoint().config for plan in many.pools.values())
    assert prefill == decode


def test_keys_that_only_gateways_read_replace_no_replica():
    keys = {"prefill": {}, "decode": {}, "tool_parser": "hermes", "transfer": {"local_prefill_below": 9}}
    assert plan_replicas(spec(**keys), "cpu") == plan_replicas(split("old", 1, 1), "cpu")
