"""The ways in which people save, merge and copy checkpoints. Each function leaves one in the folder."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file, save_model

from benchmarks import random_checkpoint
from shardline.models import hub
from shardline.models.checkpoint.weight_files import INDEX_FILE, SINGLE_FILE
from shardline.models.sharding import Layout
from shardline.workers.loading import open_decoder
from shardline.workers.settings import ReplicaSettings
from tests.support.checkpoints.encoders import write_modules
from tests.support.checkpoints.families import load_adapted, write_adapter, write_family
from tests.support.reference import transformers as reference

EMBEDDING, HEAD, NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"
SMALL = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 8}
SHARD_SIZE = "30KB"


def write(folder, **options):
    return reference.write_llama(folder, **SMALL | options)


def write_random(folder, config):
    (folder / "config").mkdir(parents=True)
    (folder / "config" / "config.json").write_text(json.dumps(config))
    random_checkpoint.write_checkpoint(folder / "config", folder / "random")
    return folder / "random"


def edit_json(path, change):
    change(document := json.loads(path.read_text()))
    path.write_text(json.dumps(document))


def edit_tensors(path, change):
    tensors = {name: each.clone() for name, each in load_file(path).items()}
    change(tensors)
    save_file(tensors, path)


def shards(folder):
    return sorted(folder.glob("model-*.safetensors"))


def shard_of(folder, name):
    return folder / json.loads((folder / INDEX_FILE).read_text())["weight_map"][name]


def tying(flag, stored, is_sharded):
    """Returns a writer of a checkpoint with this flag, or none, that stores these tables."""

    def save(folder):
        tensors = load_file(write(folder) / SINGLE_FILE)
        tables = {name: tensors.pop(name).clone() for name in (EMBEDDING, HEAD)}
        nearly = tables[EMBEDDING].clone()
        nearly[37] += 1
        tables = {
            "both": tables,
            "copies": tables | {HEAD: tables[EMBEDDING].clone()},
            "one row apart": tables | {HEAD: nearly},
            "embedding": {EMBEDDING: tables[EMBEDDING]},
            "head": {HEAD: tables[HEAD]},
        }[stored]
        files = {f"model-{name}.safetensors": {name: table} for name, table in tables.items()}
        files = files | {"model-rest.safetensors": tensors} if is_sharded else {SINGLE_FILE: tensors | tables}
        files = {file: {name: each.clone() for name, each in held.items()} for file, held in files.items()}
        (folder / SINGLE_FILE).unlink()
        for file, held in files.items():
            save_file(held, folder / file)
        if is_sharded:
            places = {name: file for file, held in files.items() for name in held}
            (folder / INDEX_FILE).write_text(json.dumps({"metadata": {}, "weight_map": places}))
        edit_json(folder / "config.json", lambda config: config.pop("tie_word_embeddings"))
        if flag is not None:
            edit_json(folder / "config.json", lambda config: config.update(tie_word_embeddings=flag))

    return save


def single_file_beside_old_shards(folder):
    write(folder, shard_size=SHARD_SIZE)
    shutil.copy(write(folder.with_name("new"), initializer_range=0.2) / SINGLE_FILE, folder)


def shards_saved_over_a_single_file(folder):
    write(write(folder), shard_size=SHARD_SIZE, initializer_range=0.2)


def single_file_saved_over_shards(folder):
    write(write(folder, shard_size=SHARD_SIZE), initializer_range=0.2)


def shards_beside_unlisted_ones(folder):
    write(folder, shard_size=SHARD_SIZE)
    shutil.copy(write(folder.with_name("old"), initializer_range=0.2) / SINGLE_FILE, folder / "model-9.safetensors")


def index_with_two_files_swapped(folder):
    first, *_, last = shards(write(folder, shard_size=SHARD_SIZE))
    first.rename(folder / "swap"), last.rename(first), (folder / "swap").rename(last)


def index_that_omits_a_tensor(folder):
    edit_json(write(folder, shard_size=SHARD_SIZE) / INDEX_FILE, lambda index: index["weight_map"].pop(NORM))


def index_that_lists_a_tied_head(folder):
    last = shards(write(folder, shard_size=SHARD_SIZE, tie_word_embeddings=True))[-1]
    edit_json(folder / INDEX_FILE, lambda index: index["weight_map"].update({HEAD: last.name}))


def second_copy_in_a_later_shard(folder):
    last = shards(write(folder, shard_size=SHARD_SIZE))[-1]
    assert last != shard_of(folder, EMBEDDING)
    edit_tensors(last, lambda tensors: tensors.update({EMBEDDING: torch.randn(64, 32)}))


def second_copy_in_an_earlier_shard(folder):
    first = shards(write(folder, shard_size=SHARD_SIZE))[0]
    assert first != shard_of(folder, NORM)
    edit_tensors(first, lambda tensors: tensors.update({NORM: torch.randn(32)}))


def saved_by_safetensors(folder):
    """Of two tied tensors it keeps the head."""
    save_model(reference.load_model(write(folder.with_name("base"), tie_word_embeddings=True)), folder.with_name("all"))
    shutil.move(folder.with_name("all"), write(folder, tie_word_embeddings=True) / SINGLE_FILE)


def merged_adapter(folder, **options):
    base = write(folder.with_name("base"), tie_word_embeddings=True)
    load_adapted(base, write_adapter(folder.with_name("lora"), base, **options)).merge_and_unload().save_pretrained(
        folder
    )


def merged_adapter_with_a_trained_head(folder):
    from peft import LoraConfig, get_peft_model

    base = reference.load_model(write(folder.with_name("base"), tie_word_embeddings=True))
    model = get_peft_model(base, LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"]))
    model.base_model.model.lm_head.modules_to_save["default"].weight.data[:9] += 0.5
    model.merge_and_unload().save_pretrained(folder)


def resized_embeddings(folder):
    model = reference.load_model(write(folder.with_name("base")))
    model.resize_token_embeddings(67, mean_resizing=False)
    model.save_pretrained(folder)


def base_model_under_the_whole_models_config(folder):
    base = write(folder.with_name("base"), tie_word_embeddings=True)
    reference.load_model(base).model.save_pretrained(folder, max_shard_size=SHARD_SIZE)
    shutil.copy(base / "config.json", folder)


def links(folder):
    shutil.copytree(write(folder.with_name("blobs"), shard_size=SHARD_SIZE), folder, copy_function=link)


def link(source, target):
    Path(target).symlink_to(source)


def mixed_dtypes(folder):
    def mix(tensors):
        for number, name in enumerate(tensors):
            tensors[name] = tensors[name].to((torch.bfloat16, torch.float16, torch.float32)[number % 3])

    edit_tensors(write(folder) / SINGLE_FILE, mix)


def tied_family_with_its_own_head(name, head):
    def save(folder):
        path = write_family(folder, name) / SINGLE_FILE
        [shape] = {each.shape for key, each in load_file(path).items() if "embed_tokens" in key or "wte" in key}
        edit_tensors(path, lambda tensors: tensors.update({head: 0.1 * torch.randn(shape)}))

    return save


def adapter_beside_the_model(folder):
    write_adapter(folder, write(folder))


def adapter_alone(folder):
    write_adapter(folder, write(folder.with_name("base")))


def base_model(folder):
    reference.load_model(write(folder.with_name("base"))).model.save_pretrained(folder)


def resized_under_the_old_config(folder):
    resized_embeddings(folder)
    shutil.copy(folder.with_name("base") / "config.json", folder)


def compiled_model(folder):
    def rename(tensors):
        tensors.update({f"_orig_mod.{name}": tensors.pop(name) for name in list(tensors)})

    edit_tensors(write(folder) / SINGLE_FILE, rename)


def two_spellings(folder):
    edit_tensors(write(folder) / SINGLE_FILE, lambda tensors: tensors.update({"norm.weight": torch.randn(32)}))


def lfs_pointer(folder):
    write(folder, tie_word_embeddings=True)
    (folder / SINGLE_FILE).write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n")


def embedding_decoder(folder):
    write_modules(write(folder), {"pooling_mode_lasttoken": True}, "Normalize")


def with_config(**changes):
    return lambda folder: edit_json(write(folder) / "config.json", lambda config: config.update(changes))


def family_with_config(name, **changes):
    return lambda folder: edit_json(write_family(folder, name) / "config.json", lambda config: config.update(changes))


def open_rank(source, layout=Layout(), rank=0):  # noqa: B008
    settings = ReplicaSettings(str(source), "cpu", layout=layout)
    return open_decoder(settings, hub.open_checkpoint(str(source)), layout.ranks()[rank], lambda _: None)


SLIDING = {"layer_types": ["sliding_attention", "full_attention", "full_attention"], "sliding_window": 4}
EDITED_CONFIGS = {
    "llama called mistral": with_config(model_type="mistral", sliding_window=None),
    "phi3 with layer types": family_with_config("phi3", **SLIDING),
    "mixtral with layer types": family_with_config("mixtral", **SLIDING),
    "qwen3-moe with layer types": family_with_config("qwen3-moe", use_sliding_window=True, **SLIDING),
    "nested gemma3 with rope at the top": family_with_config(
        "gemma3-nested", rope_scaling={"type": "linear", "factor": 2.0}
    ),
}
TYINGS = {
    f"tied {flag}, {stored}{', sharded' * is_sharded}": (tying(flag, stored, is_sharded), flag, stored)
    for flag in (True, False, None)
    for stored in ("both", "copies", "one row apart", "embedding", "head")
    for is_sharded in ((False, True) if flag else (False,))
}
BAD_INDEXES = [
    index_with_two_files_swapped,
    index_that_omits_a_tensor,
    second_copy_in_a_later_shard,
    second_copy_in_an_earlier_shard,
]
SERVED = {
    **{name: save for name, (save, flag, stored) in TYINGS.items() if flag or stored not in ("embedding", "head")},
    **{
        save.__name__: save
        for save in (
            single_file_beside_old_shards,
            shards_saved_over_a_single_file,
            single_file_saved_over_shards,
            shards_beside_unlisted_ones,
            *BAD_INDEXES,
            index_that_lists_a_tied_head,
            saved_by_safetensors,
            merged_adapter,
            merged_adapter_with_a_trained_head,
            resized_embeddings,
            base_model_under_the_whole_models_config,
            links,
            mixed_dtypes,
        )
    },
    "gpt2 with a head": tied_family_with_its_own_head("gpt2", HEAD),
    "nested gemma3 with a head": tied_family_with_its_own_head("gemma3-nested", f"language_model.{HEAD}"),
}
REFUSED = {
    **{
        name: (save, f"{HEAD if stored == 'embedding' else EMBEDDING} is missing")
        for name, (save, _, stored) in TYINGS.items()
        if name not in SERVED
    },
    **{
        save.__name__: (save, message)
        for save, message in (
            (adapter_beside_the_model, "has an adapter_config.json"),
            (adapter_alone, "list the adapter under 'adapters'"),
            (base_model, "LlamaModel is not supported"),
            (resized_under_the_old_config, r"has shape \(67, 32\), not \(64, 32\)"),
            (compiled_model, "is missing"),
            (two_spellings, "both model.norm.weight and norm.weight"),
            (lfs_pointer, "git lfs pull"),
        )
    },
    "a window by its model type": (
        with_config(model_type="mistral", sliding_window=4),
        "model_type 'mistral' does not",
    ),
    "another model type": (with_config(model_type="granite"), "model_type 'granite' does not"),
    "nested gemma3 untied at the top": (
        family_with_config("gemma3-nested", tie_word_embeddings=False),
        f"{HEAD} is missing",
    ),
    "bidirectional": (with_config(is_causal=False), "is_causal false"),
    "another weight file": (with_config(transformers_weights="ema.safetensors"), "transformers_weights 'ema"),
}
