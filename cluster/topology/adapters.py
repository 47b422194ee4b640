"""The keys of a model's LoRA adapters."""

from pydantic import ConfigDict

from shardline.cluster.topology.section import Count, Section, Text
from shardline.workers.requests import AdapterSettings
from shardline.workers.settings import LoraSettings


class AdapterSpec(Section):
    """A LoRA adapter that PEFT saved. The model's replicas serve it under a name of its own."""

    model_config = ConfigDict(title="Adapter")

    name: Text
    """What clients send as `model`."""
    checkpoint: Text
    """A Hugging Face Hub id, or a folder, relative to this file."""
    revision: Text | None = None
    """A branch, tag or commit of a Hub adapter."""
    digest: Text | None = None
    """With lora: what its files must hash to. By default, what they hash to as the topology is applied."""

    @property
    def settings(self) -> AdapterSettings:
        return AdapterSettings(self.name, self.checkpoint, self.revision, self.digest or "")


class LoraSpec(Section):
    """Load adapters as requests need them, so that they come and go with no replica restarted."""

    model_config = ConfigDict(title="Lora")

    max_loaded: Count = LoraSettings.max_loaded
    """The adapters that a replica holds at one time."""
    max_rank: Count = LoraSettings.max_rank
    """The highest rank that an adapter may have."""
