"""Reads a rank's share of an adapter into one of its slots, on a thread beside the steps."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from shardline.models.config import DType
from shardline.models.errors import InputError
from shardline.models.hub import open_adapter
from shardline.models.lora.peft import Adapter, content_digest
from shardline.models.lora.reader import read_adapter
from shardline.models.nn.decoder import Decoder
from shardline.workers.backends.runner import Runner
from shardline.workers.requests import AdapterSettings


@dataclass(frozen=True)
class AdapterJob:
    number: int
    adapter: AdapterSettings


class AdapterLoader:
    def __init__(self, decoder: Decoder, runner: Runner, dtype: DType, max_rank: int) -> None:
        self._decoder, self._runner, self._dtype, self._max_rank = decoder, runner, dtype, max_rank
        self._thread = ThreadPoolExecutor(1, "adapters")

    def start(self, job: AdapterJob) -> Future[str | None]:
        """Returns why the adapter could not be loaded, if it could not. No request may be using the slot."""
        return self._thread.submit(self._load, job)

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _load(self, job: AdapterJob) -> str | None:
        source = job.adapter
        try:
            adapter = Adapter(open_adapter(source.checkpoint, source.revision), self._decoder.shard.config)
            adapter.check_rank(self._max_rank)
            matrices = read_adapter(self._decoder, adapter, self._dtype)
            # After the reading, so that files which were replaced meanwhile are noticed too.
            if content_digest(adapter.path.parent) != source.digest:
                raise InputError("Its files have changed since the topology was applied. Apply the topology again.")
        except Exception as error:  # The slot is untouched, so whatever went wrong concerns this adapter alone.
            return f"The adapter {source.name} cannot be loaded. {error}"
        self._runner.load_adapter(job.number, matrices)
        return None
