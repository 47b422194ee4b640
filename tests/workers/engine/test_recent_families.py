"""The recent families give transformers' logits on the CPU, on one rank and on several."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from shardline.models.checkpoint.checkpoint import Checkpoint
from shardline.models.errors import InputError
from shardline.models.lora.peft import Adapter
from shardline.models.sharding import Layout
from shardline.workers.settings import AdapterSettings, ReplicaSettings
from tests.support.checkpoints.families import WINDOW, load_adapted, write_adapter
from tests.support.checkpoints.recent_families import RECENT_FAMILIES, write_recent_family
from tests.support.engine.in_process import Driver, logits_behind, request
from tests.support.engine.threads import ThreadReplica
from tests.support.reference import transformers as reference

# It passes every window and budget, and has the token at which n-grams begin anew, once and twice in a row.
PROMPT = np.random.default_rng(0).integers(3, 500, 4 * WINDOW + 7)
PROMPT[[9, 40, 41]] = 2


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda name: write_recent_family(tmp_path_factory.mktemp(name), name, shard_size="200KB"))


def assert_logits_match(model, folder, layout, prompts=(PROMPT, PROMPT[: WINDOW - 2]), adapter=None, **options):
    """The chunks of a prompt are longer than the window, and than the chunks of a recurrence."""
    asked = [replace(request(prompt, 5, seed=seed), adapter=adapter) for seed, prompt in enumerate(prompts)]
    settings = ReplicaSettings(
        str(folder), "cpu", layout=layout, cpu_threads=1, max_step_tokens=45, max_kv_tokens=2048, **options
    )
    with ThreadReplica(settings) as replica:
        fetch_logits = replica.record_logits()
        answers, recorded = replica.ask(asked), fetch_logits()
    for each, answer in zip(asked, answers, strict=True):
        assert len(answer.token_ids) == each.max_tokens
        expected = reference.logits_for(model, each, answer)
        np.testing.assert_allclose(logits_behind(recorded, each, answer), expected, atol=2e-4)


@pytest.mark.parametrize("name", RECENT_FAMILIES)
def test_logits_are_those_of_transformers(folder_of, name):
    model = reference.load_model(folder_of(name))
    for tp in (1, 2):
        assert_logits_match(model, folder_of(name), Layout(tp))


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        *(
            (name, Layout(2, expert_parallel=True))
            for name in ("gpt-oss", "deepseek-v3", "gemma4-moe", "nemotron-latent")
        ),
        ("qwen4-moe", Layout(3)),
        ("gpt-oss", Layout(4)),
        ("qwen4-moe", Layout(pp=2)),
        ("gemma4-e", Layout(pp=2)),
    ],
    ids=str,
)
def test_on_other_layouts(folder_of, name, layout):
    assert_logits_match(reference.load_model(folder_of(name)), folder_of(name), layout)


@pytest.mark.parametrize("name", ["qwen3.5", "qwen4-moe", "deepseek-v3.2", "nemotron-h"])
def test_a_prompt_may_be_shorter_than_a_convolution_or_a_block(folder_of, name):
    assert_logits_match(reference.load_model(folder_of(name)), folder_of(name), Layout(), [PROMPT[:1], PROMPT[:2]])


@pytest.mark.parametrize("name", ["qwen4-moe", "gpt-oss", "deepseek-v3.2", "gemma4-e", "nemotron-h"])
def test_random_weights_give_finite_logits(folder_of, name):
    settings = ReplicaSettings(str(folder_of(name)), "cpu", cpu_threads=1, max_kv_tokens=2048, random_weights=True)
    with Driver(settings) as driver:
        [answer] = driver.ask([request(PROMPT[:30], 2)])
    assert answer.finish.reason == "length"


def test_longrope_takes_its_short_factors_if_no_sequence_may_pass_the_original_context(folder_of):
    folder = folder_of("phi4-mini")
    assert_logits_match(reference.load_model(folder), folder, Layout(), [PROMPT[:11]], max_seq_len=16)
    assert "max_seq_len" in Checkpoint(folder).notes[0]


@pytest.mark.parametrize(
    ("name", "modules"),
    [
        ("qwen3-next", r".*\.(in_proj_\w+|out_proj|[qkvo]_proj|shared_expert_gate)"),
        ("qwen4", r".*layers.*\.(in_proj_\w+|index_qk_proj|input_mix_weight_\w+|block_inject_weight|\w+_proj)"),
        ("deepseek-v3.2", r".*\.(q_[ab]_proj|kv_a_proj_with_mqa|o_proj|wq_b|wk)"),
        ("gemma4-moe", r".*\.([qkvo]_proj|mlp\.\w+_proj)"),
        ("nemotron-latent", r".*\.(in_proj|q_proj|fc\d_latent_proj)"),
    ],
)
def test_an_adapter_on_the_new_layers_gives_the_logits_of_peft(folder_of, tmp_path, name, modules):
    folder = folder_of(name)
    adapters = (AdapterSettings("tuned", str(write_adapter(tmp_path, folder, target_modules=modules, lora_alpha=2))),)
    assert_logits_match(load_adapted(folder, tmp_path), folder, Layout(2), [PROMPT[:50]], "tuned", adapters=adapters)


@pytest.mark.parametrize(("name", "module"), [("deepseek-v3", "kv_b_proj"), ("gemma4-e", "per_layer_model_projection")])
def test_an_adapter_on_a_matrix_that_takes_none_is_refused_by_name(folder_of, tmp_path, name, module):
    write_adapter(tmp_path, folder_of(name), target_modules=[module, "o_proj"])
    with pytest.raises(InputError, match=rf"{module}\.lora_A\.weight is not LoRA on a projection that this model can"):
        Adapter(tmp_path, Checkpoint(folder_of(name)).config)
