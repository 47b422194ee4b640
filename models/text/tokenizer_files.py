"""Builds a tokenizer from tokenizer.json and the files beside it, which transformers lets overrule it.

Those are tokenizer_config.json and two older ones, special_tokens_map.json and added_tokens.json.
"""

from collections.abc import Mapping
from typing import Any, cast

from tokenizers import AddedToken, Tokenizer, decoders, normalizers, pre_tokenizers, processors

from shardline.models.checkpoint.checkpoint import ADDED_TOKENS_FILE, Checkpoint, vocabulary_file
from shardline.models.errors import InputError
from shardline.models.text.kimi_tokenizer import names_kimi_tokenizer, read_kimi_tokenizer

SPECIAL_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
ADDED_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")

_END = "<|endoftext|>"
_ROBERTA = ("<s>", "</s>", "<unk>", "</s>", "<pad>", "<s>", "<mask>")
CLASSES: dict[str, tuple[str, tuple[str | None, ...]]] = {
    "LlamaTokenizer": ("BPE", ("<s>", "</s>", "<unk>")),
    "GemmaTokenizer": ("BPE", ("<bos>", "<eos>", "<unk>", None, "<pad>", None, "<mask>")),
    "Qwen2Tokenizer": ("BPE", (None, _END, _END, None, _END)),
    "GPT2Tokenizer": ("BPE", (_END, _END, _END)),
    "BertTokenizer": ("WordPiece", (None, None, "[UNK]", "[SEP]", "[PAD]", "[CLS]", "[MASK]")),
    "RobertaTokenizer": ("BPE", _ROBERTA),
    "XLMRobertaTokenizer": ("Unigram", _ROBERTA),
}
"""The classes of transformers that have settings, each with its kind of vocabulary and its default SPECIAL_ROLES."""
CLASS_OF_MODEL_TYPE = {
    "bert": "BertTokenizer",
    "gemma3": "GemmaTokenizer",
    "gemma3_text": "GemmaTokenizer",
    "gpt2": "GPT2Tokenizer",
    "qwen3": "Qwen2Tokenizer",
    "qwen3_moe": "Qwen2Tokenizer",
    "roberta": "RobertaTokenizer",
    "xlm-roberta": "XLMRobertaTokenizer",
}
"""The class of each model type where the files name none."""
FORCED_CLASSES = {"mistral": None, "mixtral": None, "phi3": None, "qwen2": "Qwen2Tokenizer"}
"""The class of each model type whatever the files name. With None, tokenizer.json is taken as it is."""

Settings = Mapping[str, Any]


def has_tokenizer(checkpoint: Checkpoint) -> bool:
    """A tiktoken file does not say how to split text, so it serves only where that is known."""
    if (path := vocabulary_file(checkpoint.folder)) is None:
        return False
    return path.suffix == ".json" or names_kimi_tokenizer(checkpoint.read_json("tokenizer_config.json"))


def read_tokenizer(checkpoint: Checkpoint) -> tuple[Tokenizer, dict[str, str]]:
    """Returns the tokenizer, and its special tokens by role."""
    path = vocabulary_file(checkpoint.folder) or checkpoint.folder / "tokenizer.json"
    settings = checkpoint.read_json("tokenizer_config.json")
    try:
        backend = Tokenizer.from_file(str(path)) if path.suffix == ".json" else read_kimi_tokenizer(path, settings)
    except Exception as error:  # The library raises nothing more specific.
        raise InputError(f"{path} cannot be read as a tokenizer: {error}") from None
    kind = _choose_class(checkpoint, settings, backend)
    defaults = {"pad_token": backend.padding["pad_token"]} if backend.padding else {}
    defaults |= {
        role: token for role, token in zip(SPECIAL_ROLES, CLASSES[kind][1] if kind else (), strict=False) if token
    }
    # Both are left over from training, and would cut or pad a prompt in silence.
    backend.no_truncation()
    backend.no_padding()
    try:
        roles = _add_tokens(checkpoint, defaults | settings, kind, backend)
        _follow_settings(settings, kind, roles, backend)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{checkpoint.folder}: tokenizer_config.json, special_tokens_map.json or {ADDED_TOKENS_FILE} has a "
            f"malformed token or setting: {error!r}"
        ) from None
    return backend, roles


def _choose_class(checkpoint: Checkpoint, settings: Settings, backend: Tokenizer) -> str | None:
    """Returns the one of CLASSES that transformers would use, if it suits the vocabulary."""
    config = checkpoint.read_json("config.json")
    model_type = str(config.get("model_type"))
    named = settings.get("tokenizer_class") or config.get("tokenizer_class") or CLASS_OF_MODEL_TYPE.get(model_type)
    kind = FORCED_CLASSES.get(model_type, str(named).removesuffix("Fast"))
    if kind not in CLASSES or CLASSES[kind][0] != type(backend.model).__name__:
        return None
    return None if kind == "LlamaTokenizer" and not backend.model.byte_fallback else kind


def _add_tokens(checkpoint: Checkpoint, settings: Settings, kind: str | None, backend: Tokenizer) -> dict[str, str]:
    """Adds the tokens that only the side files declare, and returns the special tokens by role."""
    own = backend.get_added_tokens_decoder()
    # Where tokenizer_config.json lists its added tokens, the two older files are stale.
    is_listed = "added_tokens_decoder" in settings
    older = {} if is_listed else checkpoint.read_json("special_tokens_map.json")
    roles, extras = _special_tokens(settings, older)
    if is_listed:
        by_id = {int(key): _added_token(token) for key, token in settings["added_tokens_decoder"].items()}
    else:
        special = {token.content for token in (*(roles[role] for role in SPECIAL_ROLES if role in roles), *extras)}
        numbered = checkpoint.read_json(ADDED_TOKENS_FILE).items()
        by_id = {
            int(key): AddedToken(token, special=token in special, normalized=token not in special)
            for token, key in numbered
        } | own
    if not extras and "additional_special_tokens" not in settings:
        extras = [_added_token(token, special=True) for token in older.get("additional_special_tokens") or ()]
    declared = {token.content: token for _, token in sorted(by_id.items())}
    named = {token.content: token for token in (*roles.values(), *extras)}
    undeclared = [token for content, token in named.items() if content not in declared]
    # A bundle's source passed this check, unless the bundle is older than the check, and then it must still open.
    if kind and not checkpoint.bundle:
        _check_kept(checkpoint, backend, [*declared.values(), *undeclared])
    known = {token.content for token in own.values()}
    for token in roles.values():
        if token.content in declared and token.content not in known:
            declared[token.content].special = True
    backend.add_tokens([*declared.values(), *(token for token in undeclared if token.content not in known)])
    if kind == "Qwen2Tokenizer":  # Its special tokens match exactly, and never take the spaces around them.
        backend.add_special_tokens([AddedToken(content, special=True) for content in named])
    return {role: token.content for role, token in roles.items()}


def _special_tokens(settings: Settings, older: Settings) -> tuple[dict[str, AddedToken], list[AddedToken]]:
    """Returns the special tokens that have a role, and those that are only listed, in the order of their new ids."""
    named = {**dict.fromkeys(SPECIAL_ROLES), **settings, **older}
    roles = {key: token for key, token in named.items() if key.endswith("_token") and isinstance(token, str | dict)}
    newer = settings.get("extra_special_tokens")
    extras = [] if newer and isinstance(newer, list) else list(settings.get("additional_special_tokens") or ())
    for listed in (newer, older.get("extra_special_tokens")):
        if isinstance(listed, dict):
            roles |= listed
        else:
            extras += listed or ()
    by_role = {role: _added_token(token, special=True) for role, token in roles.items() if token}
    return by_role, [_added_token(token, special=True) for token in extras]


def _added_token(token: str | Settings, **overrides: bool) -> AddedToken:
    fields = {"content": token} if isinstance(token, str) else token
    flags = {flag: fields[flag] for flag in ADDED_TOKEN_FLAGS if flag in fields}
    return AddedToken(fields["content"], **flags | overrides)


def _check_kept(checkpoint: Checkpoint, backend: Tokenizer, declared: list[AddedToken]) -> None:
    """Refuses side files under which transformers would drop or renumber a token that tokenizer.json adds."""
    rebuilt = Tokenizer(backend.model)
    rebuilt.add_tokens(declared)
    theirs = {token.content: token_id for token_id, token in rebuilt.get_added_tokens_decoder().items()}
    for token_id, token in sorted(backend.get_added_tokens_decoder().items()):
        if theirs.get(token.content) != token_id:
            raise InputError(
                f"{checkpoint.folder}: tokenizer.json adds {token.content!r} as id {token_id}, and the files beside it "
                f"do not. Remove the stale {ADDED_TOKENS_FILE}, or 'added_tokens_decoder' in tokenizer_config.json."
            )


def _follow_settings(settings: Settings, kind: str | None, roles: Mapping[str, str], backend: Tokenizer) -> None:
    """Applies the settings of the tokenizer's class. The other rules of tokenizer.json stay as they are."""
    backend.encode_special_tokens = bool(settings.get("split_special_tokens"))
    prefix_space = settings.get("add_prefix_space")
    if kind == "LlamaTokenizer":
        _set_llama_spacing(backend, prefix_space is not False, bool(settings.get("legacy")))
    elif kind == "BertTokenizer":
        backend.normalizer = normalizers.BertNormalizer(
            handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
            strip_accents=settings.get("strip_accents"),
            lowercase=settings.get("do_lower_case", True),
        )
    elif kind and backend.pre_tokenizer:
        whole = backend.pre_tokenizer
        # The stubs do not say that a Sequence is iterable.
        steps: Any = whole if isinstance(whole, pre_tokenizers.Sequence) else [whole]
        for step in steps:
            if isinstance(step, pre_tokenizers.ByteLevel):
                step.add_prefix_space = bool(prefix_space)
            elif isinstance(step, pre_tokenizers.Metaspace) and kind == "XLMRobertaTokenizer":
                step.prepend_scheme = "always" if settings.get("add_prefix_space", True) else "never"
    if kind in ("BertTokenizer", "RobertaTokenizer", "XLMRobertaTokenizer"):
        ends = ("eos_token", "bos_token") if kind == "XLMRobertaTokenizer" else ("sep_token", "cls_token")
        framing = processors.BertProcessing if kind == "BertTokenizer" else processors.RobertaProcessing
        last, first = ((roles[role], cast(int, backend.token_to_id(roles[role]))) for role in ends)
        backend.post_processor = framing(last, first)


def _set_llama_spacing(backend: Tokenizer, has_prefix_space: bool, is_legacy: bool) -> None:
    """Replaces the spacing of older SentencePiece exports, which put a space after every special token."""
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    scheme = ("always" if is_legacy else "first") if has_prefix_space else "never"
    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if has_prefix_space else steps)
