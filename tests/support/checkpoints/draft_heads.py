"""Small MTP heads and EAGLE-3 drafts, in the files and under the names that published ones have.

`holding` says how many of a head's guesses hold. With "none" the head is random. Otherwise the model is rewritten so
that its next token depends mostly on its last one, and the head learns that rule. With "all" the rule always wins,
though the context still moves the logits, and with "some" the context often overrules it.
"""

import json

import numpy as np

from shardline.models.checkpoint.checkpoint import Checkpoint

LOUDNESS = {"all": 8.0, "some": 2.5}
"""How much larger the embeddings are than all that the layers add to them."""
LEAD = 25.0
"""With "all", about the logit of the token that the rule chooses."""
OUTPUTS = ("o_proj", "out_proj", "down_proj")
PLAIN_ROPE = {"rope_theta": 5000.0, "max_position_embeddings": 16}
"""A draft has a RoPE of its own, and its context is no limit."""


class Tensors(dict):
    """The float32 tensors of a checkpoint that has one weight file."""

    def __init__(self, folder):
        from safetensors.torch import load_file

        stored = load_file(folder / "model.safetensors")
        super().__init__({name: each.float().numpy() for name, each in stored.items() if each.is_floating_point()})
        self.folder, self.stored, self.config = folder, stored, Checkpoint(folder).config
        [self.embedding] = [name for name in self if name.endswith("model.embed_tokens.weight")]
        self.trunk = self.embedding.removesuffix("embed_tokens.weight")
        self.head = next((name for name in self if name.endswith("lm_head.weight")), "lm_head.weight")

    def under(self, prefix):
        return {name.removeprefix(prefix): each for name, each in self.items() if name.startswith(prefix)}

    def save(self):
        from safetensors.torch import save_file

        tensors = self.stored | _to_torch(self, self.stored[self.embedding].dtype)
        save_file(tensors, self.folder / "model.safetensors", {"format": "pt"})


def _to_torch(tensors, dtype):
    import torch

    return {name: torch.tensor(each).to(dtype).contiguous() for name, each in tensors.items()}


def common_tokens(vocab_size):
    """The tokens that a draft guesses among. They leave out the special ones."""
    return np.array([token for token in range(3, vocab_size) if token % 16])


def make_guessable(model, holding):
    """Rewrites the embedding and the head, and returns the size of the embeddings. A second call changes nothing."""
    random, config = np.random.default_rng(1), model.config
    outputs = (each for name, each in model.under(f"{model.trunk}layers.").items() if name.split(".")[-2] in OUTPUTS)
    loudness = LOUDNESS[holding] * np.sqrt(config.num_layers * np.mean([(each**2).sum(-1).mean() for each in outputs]))
    rows = random.standard_normal((config.vocab_size, config.hidden_size))
    rows /= np.sqrt((rows**2).mean(1, keepdims=True))
    head = random.normal(0, 3 / np.sqrt(config.hidden_size), rows.shape)
    if holding == "all":
        head[:] = 0
        following = np.resize(random.permutation(common_tokens(config.vocab_size)), config.vocab_size)
        np.add.at(head, following, rows * LEAD / config.hidden_size)
    model[model.embedding], model[model.head] = rows * loudness / config.embedding_scale, head
    path = model.folder / "config.json"
    path.write_text(path.read_text().replace('"tie_word_embeddings": true', '"tie_word_embeddings": false'))
    return loudness


def add_mtp(folder, holding="none"):
    """Adds an MTP head to the checkpoint of a Qwen or DeepSeek model whose last layer has attention."""
    model, random = Tensors(folder), np.random.default_rng(2)
    config, size, layer = model.config, model.config.hidden_size, model.config.num_layers

    def shuffled(tensors):
        return {name: random.permutation(each.ravel()).reshape(each.shape) for name, each in tensors.items()}

    def scale(width):
        return random.normal(1 - config.norm_offset, 0.2, width)

    final_name = "hyper_connection_mixer." if config.streams else "norm."
    block, final = shuffled(model.under(f"{model.trunk}layers.{layer - 1}.")), model.under(model.trunk + final_name)
    of_embedding, of_hidden = random.normal(0, size**-0.5, (2, size, size))
    embedding_scale, hidden_scale = scale(size), scale(config.stream_size)
    if holding == "none":
        final = shuffled(final)
    else:
        of_embedding = np.diag(make_guessable(model, holding) / (embedding_scale + config.norm_offset))
    joined = np.concatenate([of_embedding, of_hidden], axis=1)
    if config.latent:
        prefix = block_prefix = f"model.layers.{layer}."
        final_name, own = "shared_head.norm.", {"enorm": embedding_scale, "hnorm": hidden_scale, "eh_proj": joined}
    else:
        prefix, block_prefix = "mtp.", "mtp.layers.0."
        own = {"pre_fc_norm_embedding": embedding_scale, "pre_fc_norm_hidden": hidden_scale}
        own |= {"fc_embedding": of_embedding, "fc_hidden": of_hidden} if config.streams else {"fc": joined}
    model |= {f"{prefix}{name}.weight": each for name, each in own.items()}
    model |= {block_prefix + name: each for name, each in block.items()}
    model |= {prefix + final_name + name: each for name, each in final.items()}
    model.save()
    return folder


def write_eagle3(folder, base, holding="none", form="specforge", layer=(), **options):
    """Writes a draft for the checkpoint in `base`, which it rewrites unless `holding` is "none".

    The `form` is "specforge", "speculators", which has an embedding, or "torch", which is the first in PyTorch's file.
    `layer` changes the config of its layer, and `options` the rest.
    """
    import torch
    from safetensors.torch import save_file

    model, tokens = Tensors(base), common_tokens(Checkpoint(base).config.vocab_size)
    size = model.config.hidden_size
    shape = {
        "model_type": "llama",
        "vocab_size": model.config.vocab_size,
        "hidden_size": size,
        "intermediate_size": 160,
        "num_hidden_layers": 1,
        "num_attention_heads": 2 * max(1, size // 64),
        "num_key_value_heads": max(1, size // 64),
        "head_dim": 64,
        "rms_norm_eps": 1e-5,
        **PLAIN_ROPE,
        **dict(layer),
    }
    options.setdefault("draft_vocab_size", len(tokens))
    if holding != "none":  # Otherwise the last pass's token would be as loud as this one's.
        options["norm_before_residual"] = True
    tensors = _random_draft(shape, options, size, has_embedding=form == "speculators")
    if holding != "none":
        _teach_draft(tensors, shape, model, make_guessable(model, holding), tokens)
        model.save()
    stored = _to_torch(tensors, model.stored[model.embedding].dtype)
    if options["draft_vocab_size"] < shape["vocab_size"]:
        stored["d2t"] = torch.tensor(tokens - np.arange(len(tokens)))
        stored["t2d"] = torch.tensor(np.isin(np.arange(shape["vocab_size"]), tokens))
    if form == "speculators":
        config = {"architectures": ["Eagle3Speculator"], "speculators_model_type": "eagle3"}
        config["transformer_layer_config"] = shape
    else:
        config = {"architectures": ["LlamaForCausalLM" if form == "torch" else "LlamaForCausalLMEagle3"], **shape}
        stored = {name.replace("layers.0.", "midlayer."): each for name, each in stored.items()}
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | options))
    if form == "torch":
        torch.save(stored, folder / "pytorch_model.bin")
    else:
        save_file(stored, folder / "model.safetensors")
    return folder


def _random_draft(shape, options, tap_size, has_embedding):
    size, inner, head = shape["hidden_size"], shape["intermediate_size"], shape["head_dim"]
    queries, keys = shape["num_attention_heads"] * head, shape["num_key_value_heads"] * head
    nested = options.get("eagle_config", {})
    of_layer = {
        "self_attn.q_proj": (queries, 2 * size),
        "self_attn.k_proj": (keys, 2 * size),
        "self_attn.v_proj": (keys, 2 * size),
        "self_attn.o_proj": (size, queries),
        "mlp.gate_proj": (inner, size),
        "mlp.up_proj": (inner, size),
        "mlp.down_proj": (size, inner),
        **dict.fromkeys(("input_layernorm", "hidden_norm", "post_attention_layernorm"), (size,)),
        **dict.fromkeys(("self_attn.q_norm", "self_attn.k_norm") if shape["model_type"] == "qwen3" else (), (head,)),
    }
    shapes = {
        **{f"layers.0.{name}": each for name, each in of_layer.items()},
        **({"fc": (size, 3 * tap_size)} if nested.get("use_aux_hidden_state", True) else {}),
        **({"input_norm": (3 * tap_size,)} if (options | nested).get("norm_before_fc") else {}),
        **{f"fc_norm.{index}": (tap_size,) for index in range(3 if options.get("fc_norm") else 0)},
        **({"embed_tokens": (shape["vocab_size"], size)} if has_embedding else {}),
        **(
            {"lm_head": (options["draft_vocab_size"], size)}
            if options["draft_vocab_size"] < shape["vocab_size"]
            else {}
        ),
        "norm": (size,),
    }
    random = np.random.default_rng(3)
    return {
        f"{name}.weight": random.normal(1, 0.2, each) if len(each) == 1 else random.normal(0, each[1] ** -0.5, each)
        for name, each in shapes.items()
    }


def _teach_draft(tensors, shape, model, loudness, tokens):
    """The embedding reaches a draft's residual stream only by attention, so each token is made to attend to itself."""
    size, group = shape["hidden_size"], shape["num_attention_heads"] // shape["num_key_value_heads"]
    copying = np.eye(size, 2 * size) / np.tile(tensors["layers.0.input_layernorm.weight"], 2)
    for_each_query = np.eye(size).reshape(-1, shape["head_dim"], size).repeat(group, axis=0).reshape(-1, size)
    attention = {
        "q": 2 * for_each_query @ copying,
        "k": 2 * copying,
        "v": copying + 0.02 * tensors["layers.0.self_attn.v_proj.weight"],
        "o": for_each_query.T * loudness / group,
    }
    tensors |= {f"layers.0.self_attn.{name}_proj.weight": each for name, each in attention.items()}
    tensors["norm.weight"] = model[f"{model.trunk}norm.weight"] + model.config.norm_offset
    for name, table in (("lm_head", model[model.head][tokens]), ("embed_tokens", model[model.embedding])):
        if f"{name}.weight" in tensors:
            tensors[f"{name}.weight"] = table
