"""How many times faster than real time one engine transcribes, with 100 tokens for each window of 30 seconds.

    python benchmarks/speech.py [MODEL] [--windows 480] [--at-once 1 16 128] [--device cuda]

The engine runs in this process, on random weights, so decoding files and making spectrograms are not measured. Every
window is different, so that no cache helps, and each token is drawn under the rules for timestamps.
"""

import argparse
import secrets
import time
from contextlib import closing
from pathlib import Path
from queue import SimpleQueue

import numpy as np

from shardline.models.config import ModelConfig
from shardline.models.sharding import RankMapping
from shardline.models.speech.rules import TranscriptRules
from shardline.workers.engine.rank import Rank
from shardline.workers.media.items import MediaItem
from shardline.workers.requests import Output, Request, SamplingParams
from shardline.workers.settings import RankPlacement, ReplicaSettings

WINDOW_SECONDS, TOKENS = 30, 100
PROMPT = np.arange(3, dtype=np.int32)


class Transcriber:
    def __init__(self, rank: Rank, config: ModelConfig) -> None:
        first = config.first_timestamp
        assert config.encoder is not None and first is not None
        self._rank, self._num_rows, self._outputs = rank, config.encoder.max_length, SimpleQueue[Output]()
        self._spectrogram = np.random.default_rng().standard_normal(config.encoder.spectrogram_shape, np.float32)
        self._sampling = SamplingParams(transcript=TranscriptRules((), (), first - 1, first, True, first + 50))
        rank.start(lambda output: self._outputs.put(output) if output.finishes else None)

    def measure(self, num_windows: int, at_once: int) -> str:
        began, submitted, ended = time.perf_counter(), 0, 0
        while ended < num_windows:
            count = min(num_windows, ended + at_once) - submitted
            self._rank.submit([self._request() for _ in range(count)])
            finishes = self._outputs.get().finishes
            assert all(each.reason == "length" for each in finishes), finishes
            submitted, ended = submitted + count, ended + len(finishes)
        seconds = (time.perf_counter() - began) / num_windows
        return f"{at_once} at once: {WINDOW_SECONDS / seconds:,.0f} times real time, {1e3 * seconds:.1f} ms a window"

    def _request(self) -> Request:
        """A digest of its own makes each window another to the caches."""
        window = MediaItem(secrets.token_bytes(32), self._spectrogram, 0, self._num_rows)
        return Request(secrets.randbits(63), PROMPT, TOKENS, self._sampling, frozenset(), media=(window,))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", type=Path, default=Path(__file__).parent / "whisper-large-v3-turbo")
    parser.add_argument("--windows", type=int, default=480, help="the most windows in one measurement")
    parser.add_argument("--at-once", type=int, nargs="+", default=[1, 16, 128], help="the windows in flight")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    options = parser.parse_args()
    settings = ReplicaSettings(
        str(options.model.resolve()), options.device, random_weights=True, max_running=max(options.at_once)
    )
    with closing(Rank(settings, RankMapping(settings.layout, 0), RankPlacement(), print)) as rank:
        print(rank.report.detail)
        transcriber = Transcriber(rank, settings.open_checkpoint().config)
        transcriber.measure(1, 1)
        for at_once in options.at_once:
            print(transcriber.measure(min(options.windows, 8 * at_once), at_once))


if __name__ == "__main__":
    main()
