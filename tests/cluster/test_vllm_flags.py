"""vLLM's flags, from the command line to the topology that would be served."""

import json
import re
import shlex
from pathlib import Path

import pytest
from typer.testing import CliRunner

from shardline.cluster.cli import app
from shardline.cluster.commands.vllm_flags import FLAGS, translate
from shardline.models.errors import InputError
from tests.support.server.serving import write_topology


@pytest.fixture
def served(tiny, monkeypatch):
    """A function that gives the topology, the keys and the output for a command line. MODEL is a folder."""
    calls = []
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr(
        "shardline.cluster.launch.server.run_server", lambda read, *rest: calls.append((read(), rest[2]))
    )

    def run(line):
        result = CliRunner().invoke(
            app, shlex.split(f"serve {line}".replace("MODEL", str(tiny.folder))), catch_exceptions=False
        )
        assert result.exit_code == 0, result.output
        return *calls[-1], result.output

    return run


def test_a_command_line_written_for_vllm_describes_the_model(served, tiny, tiny_adapter, monkeypatch):
    monkeypatch.chdir(tiny_adapter.parent)
    monkeypatch.setenv("OUR_KEY", "secret")
    topology, keys, output = served(
        f"""--dtype half -tp 2 MODEL --served-model-name chat gpt --pipeline_parallel_size=2 -dp 3 --max-model-len 0.1k
        --gpu-memory-utilization 0.9 --max-num-seqs 8 --max-num-batched-tokens 1K --block-size 32 --port 9 --seed -1
        --kv-cache-dtype fp8_e4m3 --enable-prefix-caching --kv-offloading-size 2 --trust-remote-code --enable-lora
        --lora-modules tuned={tiny_adapter.name} --tool-call-parser openai --reasoning-parser qwen3 --api_key -q1
        --hf-overrides '{{"rms_norm_eps": 0.01}}' --override-generation-config '{{"top_k": 5}}' --api-key-env OUR_KEY
        --default-chat-template-kwargs '{{"enable_thinking": false}}' --allowed-origins '["*"]' --api-server-count 2"""
    )
    assert topology.model_dump(exclude_defaults=True) == {
        "version": 1,
        "gateways": 2,
        "cors_origins": ("*",),
        "models": (
            {
                "name": "chat",
                "aliases": ("gpt",),
                "checkpoint": str(tiny.folder),
                "config_overrides": {"rms_norm_eps": 0.01},
                "dtype": "float16",
                "max_seq_len": 100,
                "gpu_memory_fraction": 0.9,
                "tool_parser": "harmony",
                "reasoning_parser": "think",
                "chat_template_kwargs": {"enable_thinking": False},
                "generation_defaults": {"top_k": 5},
                "adapters": ({"name": "tuned", "checkpoint": str(tiny_adapter)},),
                "kv_cache": {"block_size": 32, "dtype": "fp8", "host_gb": 2**31 / 1e9},
                "workers": {"replicas": 3, "tp": 2, "pp": 2, "max_running": 8, "max_step_tokens": 1024},
            },
        ),
    }
    assert keys == {"-q1", "secret"}
    assert [line.partition(" has no effect. ")[0] for line in output.splitlines()] == ["--trust-remote-code", "--seed"]


@pytest.mark.parametrize(
    ("config", "keys"),
    [
        (
            {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 4},
            {"method": "lookup", "max_tokens": 3},
        ),
        ({"model": "[ngram]"}, {}),
        ({"method": "qwen3_next_mtp"}, {"method": "mtp"}),
        (
            {"method": "eagle3", "model": "a/b", "revision": "c"},
            {"method": "eagle3", "draft": "a/b", "draft_revision": "c"},
        ),
    ],
)
def test_a_speculative_config_becomes_the_keys_of_speculation(config, keys):
    assert translate(["-sc", json.dumps(config)]).settings == [("-sc", "speculation", keys)]


def test_values_that_ask_for_the_default_set_nothing(served):
    flags = "--dtype auto --max-model-len -1 --load-format auto --generation-config auto"
    assert served(f"--model MODEL {flags}") == served("MODEL")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--gpu-memory-utilization 2", "--gpu-memory-utilization: '2' is not allowed. Use 1 or less."),
        ("--max-model-len long", "--max-model-len: 'long' is not a length"),
        ("--max-num-seqs", "--max-num-seqs: expected one argument"),
        ("--hf-overrides {a:1}", "--hf-overrides: This is not JSON"),
        ("--hf-overrides [1]", "--hf-overrides: [1] is not allowed"),
        ("""--hf-overrides '{"architectures": ["Unheard"]}'""", "with config_overrides laid over"),
        ("""--override-generation-config '{"temprature": 1}'""", "config: temprature: Unknown key. Did you mean"),
        ("--tool-call-parser pythonic", "--tool-call-parser: 'pythonic' is not allowed"),
        ("--lora-modules a=./absent", "--lora-modules: [0].checkpoint: There is no folder"),
        ("""--speculative-config '{"method": "medusa"}'""", "--speculative-config: method: 'medusa' is not allowed"),
        ("""--speculative-config '{"model": "./absent"}'""", "--speculative-config: draft: There is no folder"),
        ("""--speculative-config '{"parallel_drafting": true}'""", "no equivalent of parallel_drafting"),
        ("--task reward", "--task: 'reward' is not allowed"),
        ("--task transcription", "LlamaForCausalLM has no encoder of speech"),
        ("--lora-modules a", "Write NAME=PATH"),
        ("--served-model-name a b a", "--served-model-name: The name 'a' is given twice"),
        ("""--allowed-origins '["http://a/"]'""", "--allowed-origins: [0]: 'http://a/' is not an origin"),
        ("--no-enable-prefix-caching --kv-offloading-size 1", "--kv-offloading-size: This extends the prefix cache"),
        ("--download-dir /models", "--download-dir: Shardline has no such flag. Set HF_HUB_CACHE."),
        ("--api-key one two", "Each --api-key takes one key"),
        ("--api-key-env NOT_SET_ANYWHERE", "is empty or not set"),
        ("--ssl-keyfile key.pem", "needs --ssl-certfile"),
        ("--ssl-certfile absent.pem", "cannot be loaded: No such file"),
        ("--ssl-certfile MODEL/config.json", "cannot be loaded"),
        ("--ssl-certfile a.pem --address auto", "End TLS before them"),
    ],
)
def test_a_mistake_is_named_by_the_flag_that_was_typed(served, flags, words):
    with pytest.raises(InputError, match=re.escape(words)):
        served(f"MODEL {flags}")


def test_a_topology_file_takes_the_gateways_flags_and_no_models(served, tiny, tmp_path):
    path = write_topology(tmp_path, {"name": "m", "checkpoint": tiny.folder}, gateways=3, request_log="own")
    assert served(str(path))[0].request_log == str(tmp_path / "own")
    topology, *_ = served(f"{path} --request-log {tmp_path}/other")
    assert (topology.gateways, topology.request_log) == (3, str(tmp_path / "other"))
    with pytest.raises(InputError, match=r"--max-num-seqs cannot be used .* Set workers\.max_running in"):
        served(f"{path} --max-num-seqs 4")


def test_the_manual_lists_every_flag():
    manual = (Path(__file__).parents[2] / "docs/vllm.md").read_text()
    assert [name for flag in FLAGS for name in flag.names.split() if f"`{name}`" not in manual] == []
