"""Towers on the GPU: their kernels against NumPy, and prompts with pictures against transformers."""

from dataclasses import replace

import numpy as np
import pytest

from shardline.models.families.raw_config import RawConfig
from shardline.models.families.towers import qwen
from shardline.models.families.towers.reading import VisionSources
from shardline.models.nn.tower import Tower
from shardline.models.sharding import Layout
from shardline.models.vision.patches import PatchOrder
from shardline.workers.backends.cpu.tower import NumpyTowerOps
from shardline.workers.settings import ReplicaSettings
from tests.gpu.logits_check import answer_on, layout_id, settings_for
from tests.gpu.recorded_model import serving_recorded
from tests.support.checkpoints.gpu_shapes import DELTA_NET, GEMMA4, SPARSE_DELTA_NET
from tests.support.checkpoints.shapes import shard_of
from tests.support.checkpoints.vision import (
    ABOUT_A_SQUARE,
    IMAGE_ID,
    Question,
    Reference,
    drawing,
    mrope,
    question,
    square,
    write_vision_family,
)
from tests.support.engine.in_process import logits_behind
from tests.support.engine.pairs import paired, start
from tests.support.server.pictures import chat

# By family: what gives the decoder heads that the kernels take, and the tower the heads of a published one.
CHANGES = {
    "qwen3-vl": ({"head_dim": 128} | mrope(24, 20, 20), {"hidden_size": 144}),
    "gemma4": (GEMMA4, {"head_dim": 72}),
    "qwen2.5-vl": ({"hidden_size": 256} | mrope(8, 12, 12), {"hidden_size": 160, "out_hidden_size": 256}),
    "gemma3": ({}, {"hidden_size": 144}),
    "smolvlm": ({"head_dim": 64}, {"hidden_size": 128}),
    "gemma4-e": (GEMMA4, {"head_dim": 64}),
    "qwen3.5": (DELTA_NET | mrope(3, 3, 2), {}),
    "qwen4": (SPARSE_DELTA_NET | mrope(3, 3, 2), {}),
}
BUCKET = 1536


def context_and_tower(stream, head_size, dtype="bfloat16"):
    from shardline.workers.backends.cuda.graph.launch import LaunchContext

    keys = {"depth": 2, "hidden_size": 3 * head_size, "num_heads": 3, "patch_size": 4, "num_position_embeddings": 25}
    decoder, raw = shard_of().config, RawConfig({"vision_config": keys})
    vision = qwen.read_qwen3_5(VisionSources(decoder, raw, RawConfig({}), 64))
    tower = Tower(replace(vision, window=3, full_layers=(1,)), decoder)
    return LaunchContext(stream, tower.shard, ReplicaSettings("", "cuda", dtype=dtype)), tower


@pytest.mark.parametrize("head_size", [64, 72, 80])
def test_the_kernels_agree_with_numpy(stream, each_generation, head_size):
    from shardline.workers.backends.cuda.kernel_table import select_kernels
    from shardline.workers.backends.cuda.programs import programs_of
    from shardline.workers.backends.cuda.self_check.tower import check_tower_kernels

    context, tower = context_and_tower(stream, head_size)
    selection = select_kernels(programs_of(context.target.settings, tower).bucketed, context.target, range(1000))
    assert ("wgmma" in selection.summary()) == (stream.gpu.capability == 90)
    check_tower_kernels(context, selection, tower.vision)


@pytest.mark.parametrize(("head_size", "dtype"), [(72, "bfloat16"), (64, "float16"), (80, "float16")])
def test_attention_follows_scores_that_outgrow_the_first_ones_and_reads_no_padding(stream, head_size, dtype):
    from shardline.workers.backends.cuda.kernels.tower.inputs import PictureInputs, bytes_per_token
    from shardline.workers.backends.cuda.self_check.trial import Trial
    from shardline.workers.backends.cuda.step.staging import StepStaging

    context, tower = context_and_tower(stream, head_size, dtype)
    trial, picture, vision, spec = Trial(context), context.shared(PictureInputs), tower.vision, tower.blocks[0].spec
    picture.allocate(vision, BUCKET)
    for rows, columns in [(1, 1), (4, 4), (1, 17), (8, 8), (13, 23)]:
        pixels = np.zeros((rows * vision.token_side, columns * vision.token_side, 3), np.uint8)
        order = PatchOrder.of(vision, *pixels.shape[:2])
        picture.send(StepStaging(stream, BUCKET * sum(bytes_per_token(vision).values())), pixels, order, order.tokens)
        qkv = trial.normal(length := len(order.places), 3, 3 * head_size)
        qkv[:, 1] *= 2 ** (6 * np.arange(length) // length)[:, None]  # The largest scores end near 100.
        padded = np.pad(qkv.reshape(length, -1), ((0, BUCKET - length), (0, 0)), constant_values=np.nan)
        got = trial.run("patch_attention", (BUCKET, 3 * head_size), trial.value(padded), spec, False)
        expected = NumpyTowerOps({}, pixels, order).patch_attention(padded[:length], spec, False)
        trial.compare("attention", got, expected, tolerance=0.01 if dtype == "bfloat16" else 0.002)


def assert_within_twice_the_error_of_transformers(folder, recorded, questions, answers, summarise=np.linalg.norm):
    exact, rounded = Reference(folder), Reference(folder, "bfloat16")
    for asked, answer in zip(questions, answers, strict=True):
        wanted = exact.logits_for(asked, answer)
        ours, theirs = logits_behind(recorded, asked.request, answer), rounded.logits_for(asked, answer)
        ratio = np.divide(*(summarise(np.linalg.norm(each - wanted, axis=1)) for each in (ours, theirs)))
        print(f"error against float32: {ratio:.2f} times transformers' own")
        assert ratio < 2


@pytest.mark.parametrize("layout", [Layout(), Layout(2)], ids=layout_id)
@pytest.mark.parametrize("name", CHANGES)
def test_logits_are_within_twice_transformers_own_error(tmp_path, num_gpus, name, layout):
    folder = write_vision_family(tmp_path, name, *CHANGES[name])
    prompts = [(5, drawing(0), 3, drawing(1, 37, 70), 6), (30,), (40, drawing(2, 9, 5), 2), (1, drawing(0), 9)]
    options = {"max_tokens": 10, "logit_bias": ((IMAGE_ID, -100),)}
    questions = [question(folder, parts, seed=seed, **options) for seed, parts in enumerate(prompts)]
    settings = settings_for(folder, dtype="bfloat16", layout=layout)
    recorded, answers = answer_on(settings, num_gpus, [each.request for each in questions])
    # Rounding changes the odd choice of experts or keys, and one such token would decide a sum.
    summarise = np.median if name == "qwen4" else np.linalg.norm
    assert_within_twice_the_error_of_transformers(folder, recorded, questions, answers, summarise)


def test_a_decode_replica_goes_on_from_the_pictures_that_prefill_saw(tmp_path, num_gpus):
    folder = write_vision_family(tmp_path, "qwen3-vl", *CHANGES["qwen3-vl"])
    asked = question(folder, (5, drawing(0), 3, drawing(1, 37, 70), 6), 10, logit_bias=((IMAGE_ID, -100),))
    options = {"device": "cuda", "gpus_per_rank": 0.2, "num_gpus": num_gpus, "dtype": "bfloat16"}
    options |= {"max_kv_tokens": 4096, "max_running": 16, "max_step_tokens": 64}
    with paired(start(folder, "prefill", **options), start(folder, "decode", first_gpu=1, **options)) as pair:
        assert pair.precheck().verdict == "PASS"
        before, fetch_logits = pair.decode.load(), pair.decode.record_logits()
        _, [continued] = pair.run_prefill([asked.request])
        answers, recorded, after = pair.decode.ask([continued]), fetch_logits(), pair.decode.load()
    assert (after.transfers_completed, after.computed_prompt_tokens) == (1, before.computed_prompt_tokens)
    assert_within_twice_the_error_of_transformers(folder, recorded, [Question(continued, asked.images)], answers)


def test_the_real_smolvlm_tells_two_pictures_apart_and_caches_one(smolvlm):
    """Each picture is cut into four tiles, and a small copy of the whole follows them."""
    pictures = [square(colour, width=320) for colour in ("red", "blue", "red")]
    with serving_recorded(str(smolvlm.folder)) as (model, client):
        bodies = (chat(picture, ABOUT_A_SQUARE, model="real", max_tokens=16, temperature=0) for picture in pictures)
        replies = [client.chat.completions.create(**body) for body in bodies]
    print(texts := [reply.choices[0].message.content.lower() for reply in replies])
    assert "red" in texts[0] and "blue" in texts[1] and "red" in texts[2]
    assert [reply.usage.prompt_tokens_details.cached_tokens > 5 * 64 for reply in replies] == [False, False, True]
    questions = [Question(asked, [picture]) for asked, picture in zip(model.requests, pictures, strict=True)]
    assert_within_twice_the_error_of_transformers(smolvlm.folder, model.logits, questions, model.answers)
