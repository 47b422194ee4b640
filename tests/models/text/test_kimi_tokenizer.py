"""Kimi's tiktoken file gives the ids that tiktoken does."""

import json
import random
from base64 import b64encode

import pytest
import tiktoken
import tokenizers

from shardline.cluster.control.stored_files import tokenizer_digest
from shardline.models.checkpoint.checkpoint import Checkpoint
from shardline.models.errors import InputError
from shardline.models.text.byte_level import BYTE_OF
from shardline.models.text.grammar import compile_grammar, grammar_tokenizer
from shardline.models.text.kimi_tokenizer import PIECES
from shardline.models.text.tokenizer import load_tokenizer

WORDS = [
    "the",
    "tide",
    "Tide",
    "TIDES",
    "it's",
    "I'LL",
    "McDonald",
    "汉字",
    "潮水の",
    "12345",
    "élan",
    "naïve",
    "ǅ",
    "мир",
    "🌊",
    "!?",
    "...",
    "\n",
    "\r\n",
    "\t",
]
WORDS += [" "] * 8
NAMED = {0: ("[BOS]", True), 1: ("[EOS]", True), 2: ("<|im_end|>", True), 22: ("<think>", False), 255: ("[PAD]", True)}


def texts(seed, count):
    draw = random.Random(seed)
    return ["".join(draw.choices(WORDS, k=20)) for _ in range(count)]


@pytest.fixture(scope="module")
def ranks():
    """It is trained on unsplit text, so that a wrong split would give other ids."""
    trained, alphabet = tokenizers.Tokenizer(tokenizers.models.BPE()), list(BYTE_OF)
    trained.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=700, initial_alphabet=alphabet, show_progress=False)
    trained.train_from_iterator(texts(0, 300), trainer)
    return {bytes(map(BYTE_OF.get, token)): rank for token, rank in trained.get_vocab().items()}


@pytest.fixture
def folder(tmp_path, ranks, smol):
    settings = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "added_tokens_decoder": {700 + at: {"content": text, "special": flag} for at, (text, flag) in NAMED.items()},
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    (tmp_path / "config.json").write_text(json.dumps(smol.read_json("config.json") | {"vocab_size": 956}))
    (tmp_path / "tiktoken.model").write_bytes(b"".join(b"%s %d\n" % (b64encode(k), v) for k, v in ranks.items()))
    return tmp_path


def test_ids_are_tiktokens_and_decode_to_the_text(folder, ranks):
    special = {text: 700 + at for at, (text, _) in NAMED.items()} | {"<|reserved_token_703|>": 703}
    reference = tiktoken.Encoding("kimi", pat_str="|".join(PIECES), mergeable_ranks=ranks, special_tokens=special)
    tokenizer = load_tokenizer(Checkpoint(folder))
    for text in [*texts(1, 200), "[BOS]a<think> b<|im_end|>\n[PAD]<|reserved_token_703|>"]:
        ids = tokenizer.encode(text, add_special_tokens=True)
        assert ids == reference.encode(text, allowed_special="all")
        assert tokenizer.decode(ids) == text
    assert (tokenizer.special_id("eos_token"), tokenizer.piece(702), tokenizer.piece(722)) == (701, b"", b"<think>")


def test_grammars_and_digests_see_the_file(folder):
    ids = load_tokenizer(checkpoint := Checkpoint(folder)).encode("the 汉字", add_special_tokens=False)
    matcher = compile_grammar(grammar_tokenizer(checkpoint, frozenset({701})), 'start: "the 汉字"')
    assert matcher.consume_tokens(ids) and matcher.is_accepting()
    assert tokenizer_digest(folder)


@pytest.mark.parametrize("content", [b"", b"YQ== 0\n", b"not base64\n", b"version https://git-lfs\n"])
def test_a_damaged_file_is_refused(folder, content):
    (folder / "tiktoken.model").write_bytes(content)
    with pytest.raises(InputError, match=r"tiktoken\.model cannot be read as a tokenizer"):
        load_tokenizer(Checkpoint(folder))


def test_the_file_of_another_family_is_not_split_as_kimis(folder):
    (folder / "tokenizer_config.json").write_text("{}")
    assert load_tokenizer(Checkpoint(folder)) is None
