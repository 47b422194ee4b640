import threading
from concurrent.futures import ThreadPoolExecutor

from shardline.models.grammar import grammar_tokenizer
from tests.text_checkpoints import write_sentencepiece


def test_requests_that_arrive_together_build_one_tokenizer(tmp_path):
    checkpoint, together = write_sentencepiece(tmp_path), threading.Barrier(4)

    def ask(_):
        together.wait()
        return grammar_tokenizer(checkpoint, frozenset({2}))

    with ThreadPoolExecutor(4) as threads:
        assert len(set(threads.map(ask, range(4)))) == 1
