"""What the digests of a rank's weights show."""

import errno
import os
from unittest.mock import Mock

import numpy as np
import pytest

from shardline.models.checkpoint.weight_files import SINGLE_FILE
from shardline.models.errors import ShardlineError
from tests.support.checkpoints.saved import (
    EMBEDDING,
    HEAD,
    NORM,
    SHARD_SIZE,
    edit_tensors,
    merged_adapter,
    open_rank,
    write,
)


@pytest.mark.parametrize(("name", "place"), [(EMBEDDING, 37), (HEAD, 62), (NORM, 5)])
def test_digests_show_one_trained_row_of_a_table_and_one_element_of_a_vector(tmp_path, name, place):
    *_, before = open_rank(write(tmp_path))
    edit_tensors(tmp_path / SINGLE_FILE, lambda tensors: tensors[name][place].add_(0.01))
    assert [key for key, _ in open_rank(tmp_path)[2].items() - before.items()] == [name]


def test_digests_show_a_merged_adapter_but_not_other_shards(tmp_path):
    merged_adapter(tmp_path / "merged", target_modules=["v_proj"], r=1)
    write(tmp_path / "sharded", tie_word_embeddings=True, shard_size=SHARD_SIZE)
    base, merged, sharded = (open_rank(tmp_path / name)[2] for name in ("base", "merged", "sharded"))
    assert sharded == base
    assert {key for key in base if base[key] != merged[key]} == {key for key in base if "v_proj" in key}


def test_a_file_that_is_replaced_while_a_rank_loads_stops_it(tmp_path):
    decoder, reader, _ = open_rank(write(tmp_path / "old"))
    (write(tmp_path / "new", initializer_range=0.2) / SINGLE_FILE).rename(tmp_path / "old" / SINGLE_FILE)
    with pytest.raises(ShardlineError, match="changed while it was being read"):
        reader.read(decoder.embedding, "float32")


def test_a_file_system_may_return_a_few_bytes_at_a_time(tmp_path, monkeypatch):
    decoder, reader, _ = open_rank(write(tmp_path))
    digests, embedding, preadv = reader.digests(), reader.read(decoder.embedding, "float32"), os.preadv
    monkeypatch.setattr(os, "preadv", lambda file, buffers, offset: preadv(file, [buffers[0][:13]], offset))
    assert reader.digests() == digests
    np.testing.assert_array_equal(reader.read(decoder.embedding, "float32"), embedding)


@pytest.mark.parametrize(
    ("outcome", "cause"),
    [(0, "changed while it was being read"), (OSError(errno.EIO, "Input/output error"), "cannot be read: Input")],
    ids=["an early end", "an error"],
)
def test_a_read_that_fails_names_the_file_even_if_its_status_is_as_before(tmp_path, monkeypatch, outcome, cause):
    """A network disk may still report the old size of a file that another node has cut short."""
    decoder, reader, _ = open_rank(write(tmp_path))
    monkeypatch.setattr(os, "preadv", Mock(side_effect=[outcome]))
    with pytest.raises(ShardlineError, match=f"{SINGLE_FILE} {cause}"):
        reader.read(decoder.embedding, "float32")
