import json
import shutil
from pathlib import Path

import pytest
import yaml

from shardline.cluster.topology.file import load_topology, save_topology
from shardline.cluster.topology.pool import Pool
from shardline.cluster.topology.spec import Topology
from shardline.models.errors import InputError
from shardline.models.sharding import Layout
from shardline.workers.settings import ReplicaSettings

HEAD = """\
version: 1
models:
  - name: café🙂
    checkpoint: ./checkpoints/small
"""
CLEAN = HEAD + "    workers: {replicas: 2, tp: 2}\n    kv_cache: {block_size: 32, prefix_cache: false}\n"

SAVED_FORMS = {
    "BOM": CLEAN.encode("utf-8-sig"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "UTF-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 without BOM": CLEAN.encode("utf-16-be"),
    "quoted numbers": CLEAN.replace(" 2", ' "2"').replace("32", "'32'").replace(" 1", ' "1"').replace("false", '"no"'),
    "whole numbers with a point": CLEAN.replace(" 2", " 2.0").replace("32", "32.0").replace(" 1", " 1.0"),
    "no-break spaces": CLEAN.replace(" ", "\N{NO-BREAK SPACE}"),
    "document markers": f"---\n{CLEAN}---\n",
    "tab in a comment": f"#\ta note\n{CLEAN}",
    "JSON": json.dumps(yaml.safe_load(CLEAN)),
    "JSON with tabs": json.dumps(yaml.safe_load(CLEAN), indent="\t", ensure_ascii=False),
    "anchor": CLEAN.replace("2, tp: 2", "&two 2, tp: *two"),
    "merge keys": CLEAN.replace("replicas: 2, tp: 2", "tp: 2, <<: [{replicas: 2, tp: 4}, {replicas: 9}]"),
}

# What follows HEAD, the line to be named, and the words to be said.
MISTAKES = [
    ("    workers: {replica: 2}", 5, "workers.replica: Unknown key. Did you mean 'replicas'?"),
    ("    Max-Seq-Len: 64", 5, "Did you mean 'max_seq_len'?"),
    ("    weather: red", 5, "use one of: name, checkpoint,"),
    ("    tp: 2", 5, "Move it under workers"),
    ("    gateways: 2", 5, "Move it to the top level"),
    ("    name: again", 5, "already set on line 3"),
    ("  - {name: café🙂, checkpoint: ./checkpoints/small}", 5, "The model on line 3 is also named"),
    ("    aliases: [other, café🙂]", 5, "The model on line 3 is also named"),
    ("  - name: other", 5, "checkpoint: This key is required"),
    ("  - {name: other, checkpont: x}", 5, "Did you mean 'checkpoint'?"),
    ("  - {name: other, checkpoint: ./absent}", 5, "There is no folder"),
    ('  - {name: "a\\nb", checkpoint: ./checkpoints/small}', 5, "holds a line break"),
    ("    revision: main", 4, "has no revision"),
    ("    workers: {replicas: {min: 3, max: 2}}", 5, "workers.replicas.max: 2 is less than min. Use 3 or more."),
    ("    workers: {replicas: {min: 0, max: 2}}", 5, "workers.replicas.min: '0' is not allowed. Use 1 or more."),
    ("    workers: {replicas: {min: 1}}", 5, "workers.replicas.max: This key is required"),
    ("    workers: {replicas: {maxx: 2}}", 5, "workers.replicas.maxx: Unknown key. Did you mean 'max'?"),
    ("    workers: {replicas: [1, 2]}", 5, "workers.replicas: ['1', '2'] is not allowed. Use a whole number."),
    ("    workers: {max: 2}", 5, "workers.max: This key does not belong here. Move it under replicas."),
    ("    workers: {context_parallel_size: 2}", 5, "Context parallelism is not supported. Use tp or pp."),
    ("    quantization: awq", 5, "Use 'fp8' or 'none'"),
    ("    quantisation: fp8", 5, "Did you mean 'quantization'?"),
    ("    device: cpu\n    quantization: fp8", 6, "quantization: fp8 quantization needs a GPU"),
    ("    quantization: fp8\n    workers: {tp: 33}", 6, "32 attention heads"),
    ("    kv_cache: {dtype: int8}", 5, "Use 'auto' or 'fp8'"),
    ("    kv_cache_dtype: fp8", 5, "Use dtype under kv_cache"),
    ("    workers: 2", 5, "Use a mapping with keys from: replicas, tp"),
    ("    workers:\n      tp:", 6, "The value is missing. Use a whole number"),
    ("    workers:\n      tp: true", 6, "Use a whole number"),
    ("    workers:\n      tp: 1.5", 6, "Use a whole number"),
    ("    workers:\n      tp: 0", 6, "Use 1 or more"),
    ("    workers:\n      tp: 33", 6, "32 attention heads"),
    ("    workers:\n      pp: 33", 6, "32 layers"),
    ("    workers: {gpus_per_rank: 0}", 5, "Use 0.0001 or more"),
    ("    workers: {gpus_per_rank: 2}", 5, "Use 1 or less"),
    ("    gpu_memory_fraction: nan", 5, "Use a finite number"),
    ("    max_seq_len: 131073", 5, "Use 131072 or less"),
    ("    kv_cache: {block_size: 48}", 5, "Use 16, 32, 64, 128 or 256"),
    ("    kv_cache: {max_tokens: 8}", 5, "less than one block"),
    ("    max_seq_len: 100\n    kv_cache: {max_tokens: 100}", 6, "Use 112 or more"),
    ("    device: gpu", 5, "Use 'auto', 'cuda' or 'cpu'"),
    ("    device: cpu\n    dtype: float16", 6, "computes in float32"),
    ("    workers: {expert_parallel: true}", 5, "needs a mixture of experts"),
    ("    workers: {data_parallel_attention: true}", 5, "keeps only a latent cache"),
    ("    adapters:\n      - {name: a, checkpoint: checkpoints/small}", 6, "has no adapter_config.json"),
    ("    speculation: {draft: ./absent}", 5, "There is no folder"),
    ("    speculation: {draft_revision: main}", 5, "There is no draft"),
    ("    speculation: {method: eagle3}", 5, "The method eagle3 needs a draft"),
    ("    speculation: {method: mtp, draft: checkpoints/small}", 5, "The method mtp takes no draft"),
    ("    speculation: {method: mtp}", 5, "runs no MTP head for LlamaForCausalLM"),
    ("    speculation: {method: eagle3, draft: checkpoints/small}", 5, "is not that of an EAGLE-3 draft"),
    ("    speculation: {draft: checkpoints/eagle3}", 5, "Set method to eagle3"),
    ("    prefill: {}", 3, "Add a decode pool"),
    ("    decode: {}", 5, "Add a prefill pool"),
    ("    workers: {}\n    prefill: {}\n    decode: {}", 7, "not both"),
    ("    transfer: {timeout_s: 5}", 5, "Nothing is transferred"),
    ("    device: cpu\n    prefill: {}\n    decode: {}\n    transfer: {transport: ipc}", 8, "Use auto or host"),
    ("\tdevice: cpu", 5, "has a tab"),
    ("    device:\tcpu", 5, "has a tab"),
    ("   device: cpu", 5, "not valid YAML"),
    ("    workers: *absent", 5, "undefined alias 'absent'"),
    ("    workers: {<<: 3}", 5, "Only mappings can be merged"),
    ("    device: {{ device }}", 5, "fill in any {{ }}"),
    ("    device: !env cpu", 5, "The tag !env is not supported"),
    ("    device: \0", 5, "U+0000"),
    ("```", 5, "Code fences"),
    ("---\nversion: 1", 6, "second YAML document"),
]


def refusal(path):
    with pytest.raises(InputError) as caught:
        load_topology(path)
    return str(caught.value)


def test_adapters_and_drafts_are_found_beside_the_file_and_names_are_shared_with_models(write, tiny, tiny_adapter):
    model = f"version: 1\nmodels:\n  - name: tiny\n    checkpoint: {tiny.folder}\n"
    path = write(model + "    speculation: {draft: checkpoints/small}\n    adapters: [{name: sql, checkpoint: sql}]")
    shutil.copytree(tiny_adapter, path.parent / "sql")
    settings = load_topology(path).models[0].replica_settings("worker", "cpu")
    assert settings.adapters[0].checkpoint == str(path.parent / "sql")
    assert settings.speculation.draft == str(path.parent / "checkpoints/small")
    assert "The model on line 3 is also named" in refusal(
        write(model + "    adapters: [{name: tiny, checkpoint: sql}]")
    )


def test_a_version_1_file_keeps_its_meaning(folder):
    topology = load_topology(Path(shutil.copy(Path(__file__).with_name("version-1.yaml"), folder)))
    chat, sized = topology.models
    assert (topology.gateways, chat.name, chat.device, sized.name, sized.device) == (2, "chat", "auto", "sized", "cuda")
    assert chat.pools() == {"prefill": Pool(tp=3), "decode": Pool(replicas=2, pp=2)}
    assert chat.replica_settings("decode", "cpu") == ReplicaSettings(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "cpu",
        "main",
        layout=Layout(1, 2),
        max_seq_len=4096,
        max_kv_tokens=16384,
        transfers_kv=True,
    )
    transfer = chat.transfer
    assert (transfer.transport, transfer.timeout_s) == ("host", 12.5)
    assert (transfer.local_prefill_below, transfer.min_bandwidth_gbps) == (64, 0.5)
    assert sized.pools()["worker"].replicas == 2
    assert sized.replica_settings("worker", "cuda") == ReplicaSettings(
        checkpoint=str(folder / "checkpoints/small"),
        device="cuda",
        random_weights=True,
        dtype="float16",
        layout=Layout(2, 3),
        gpus_per_rank=0.5,
        gpu_memory_fraction=0.8,
        max_seq_len=8192,
        block_size=32,
        max_kv_tokens=65536,
        prefix_cache=False,
        max_running=48,
        max_step_tokens=512,
    )


def test_a_model_without_pools_is_one_worker_with_the_default_settings(write):
    (model,) = load_topology(write(HEAD)).models
    assert model.pools() == {"worker": Pool(replicas=1)}
    assert model.replica_settings("worker", "cpu") == ReplicaSettings(model.checkpoint, "cpu")


@pytest.mark.parametrize("content", SAVED_FORMS.values(), ids=SAVED_FORMS)
def test_files_as_people_save_them_read_like_clean_ones(write, content):
    assert load_topology(write(content)) == load_topology(write(CLEAN))


@pytest.mark.parametrize("name", ["no", "3.10", "010", "1e3", "2024-01-01", "1:30"])
def test_text_that_looks_like_another_type_stays_as_written(write, name):
    assert load_topology(write(HEAD.replace("café🙂", name))).models[0].name == name


def test_a_leading_zero_is_not_octal(write):
    assert load_topology(write(HEAD + "gateways: 010")).gateways == 10


@pytest.mark.parametrize(("rest", "line", "words"), MISTAKES)
def test_a_mistake_gets_one_message_with_its_line(write, rest, line, words):
    path = write(HEAD + rest)
    (message,) = refusal(path).splitlines()
    assert message.startswith(f"{path}:{line}: ")
    assert words in message


def test_mistakes_of_every_kind_are_reported_together_in_order(write):
    rest = """\
    workers: {tp: 64, pp: 64}
  - name: café🙂
    checkpoint: ./checkpoints/small
    device: gpu
    device: cpu
    decode: {}
gateway: 2
"""
    title, *messages = refusal(write(HEAD + rest)).splitlines()
    assert title.endswith("has 7 problems:")
    assert [int(message.split(":")[1]) for message in messages] == [5, 5, 6, 8, 9, 10, 11]


def test_a_mistake_in_an_anchor_is_reported_once(write):
    rest = "    workers: &pool {tpp: 2}\n  - {name: b, checkpoint: ./checkpoints/small, workers: *pool}"
    assert len(refusal(write(HEAD + rest)).splitlines()) == 1


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("# nothing\n", "The file is empty"),
        ("- a\n- b", "Use a mapping with keys from: version"),
        (HEAD.removeprefix("version: 1\n"), "Add 'version: 1'"),
        ("version: 1\nmodels: []", "The list is empty"),
        ("version: 1\nmodels: {name: a}", "Use a list"),
        (HEAD.replace("🙂", "").encode("cp1252"), ":3: This is not UTF-8 text"),
        (HEAD + "#" * 2**20, "over 1 MiB"),
        ("[" * 5000, "nested too deeply"),
        ("models: &a [*a]", "alias inside its own anchor"),
        ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)), "aliases"),
        ("a0: &a0 {}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(40)), "aliases"),
    ],
    ids=lambda value: repr(value[:24]),
)
def test_a_file_that_is_no_topology_says_why(write, content, words):
    assert words in refusal(write(content))


def test_a_newer_version_asks_for_an_upgrade_and_judges_no_keys(write):
    (message,) = refusal(write("version: 2\nfleets: []")).splitlines()
    assert message.endswith("Upgrade Shardline.")


def test_folders_are_relative_to_the_file_and_never_to_the_current_directory(write, folder, monkeypatch):
    (folder / "elsewhere/org/model").mkdir(parents=True)
    monkeypatch.chdir(folder / "elsewhere")
    assert load_topology(write(HEAD.replace("./", ""))).models[0].checkpoint == str(folder / "checkpoints/small")
    assert "relative to the topology file" in refusal(write(HEAD.replace("./checkpoints/small", "org/model")))


def test_a_saved_topology_reads_back_and_replaces_nothing(write, folder):
    topology, path = load_topology(write(CLEAN)), folder / "saved.yaml"
    save_topology(topology, path, "A comment.")
    with pytest.raises(InputError, match="exists already"):
        save_topology(topology.model_copy(update={"gateways": 3}), path, "")
    assert load_topology(path) == topology


def test_defaults_may_be_written_out(write):
    topology = load_topology(write(HEAD))
    assert Topology.model_validate(topology.model_dump()).model_dump() == topology.model_dump()
