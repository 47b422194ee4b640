"""One model in a gateway, with each of the versions that it has during a rollout.

A request's version is chosen before its text is read, so one version's template, tokenizer and weights see it through.
"""

import asyncio
import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NoReturn

from shardline.cluster.api.params.text_model import load_text_model
from shardline.cluster.control.stored_files import open_current, tokenizer_digest
from shardline.cluster.control.table import RoutingTable
from shardline.cluster.gateway.model import RoutedModel, Succession
from shardline.cluster.gateway.traffic import Traffic
from shardline.cluster.served_model import Prompt, ServedModel, Unavailable
from shardline.cluster.topology.checks import check_model
from shardline.cluster.topology.problems import spell
from shardline.cluster.topology.spec import ModelSpec
from shardline.models.checkpoint.checkpoint import VOCABULARY_FILES, Checkpoint
from shardline.models.errors import InputError, ShardlineError
from shardline.models.replies.dialect import ChatOverrides

RETRY_SECONDS = 30.0


@dataclass(frozen=True)
class Opened:
    checkpoint: Checkpoint
    text_digest: str
    """A digest that is equal for versions that make the same tokens of a request, and the same text of an answer."""
    tokenizer: str | None = None
    """A digest of the tokenizer's file."""


def open_version(spec: ModelSpec) -> Opened:
    """Check a version and load its tokenizer and template. The call blocks, and raises ShardlineError."""
    if problems := check_model(spec):
        raise InputError("\n".join(f"{spell(problem.place)}: {problem.text}" for problem in problems))
    checkpoint = open_current(spec)
    text = load_text_model(checkpoint, spec.chat_overrides)
    facts = (checkpoint.config.task, text.vocab_size, sorted(text.eos_token_ids), spec.chat_overrides, text.vision)
    digest = hashlib.sha256(repr((*facts, checkpoint.config.encoder, text.speech)).encode())
    for name in (*VOCABULARY_FILES, "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"):
        if (path := checkpoint.folder / name).is_file():
            digest.update(path.read_bytes())
    return Opened(checkpoint, digest.hexdigest(), tokenizer_digest(checkpoint.folder))


@dataclass(frozen=True)
class Unopened:
    """The ServedModel that stands in for a model until its checkpoint has been opened."""

    name: str
    max_seq_len: int = 0
    chat_overrides = ChatOverrides()

    @property
    def checkpoint(self) -> NoReturn:
        raise self._refusal()

    def generate(self, prompt: Prompt) -> NoReturn:
        raise self._refusal()

    def _refusal(self) -> Unavailable:
        return Unavailable(f"{self.name} is starting, or could not be opened. See /cluster for the reason.")


class VersionedModel:
    def __init__(self, name: str, traffic: Traffic, open_version: Callable[[ModelSpec], Opened]) -> None:
        """Make a model with no versions. It goes by `name` until the first table has come."""
        self.name = name
        self.traffic = traffic
        self.table = RoutingTable("", ())
        self._open_version = open_version
        self._target = ""
        self._versions: dict[str, RoutedModel] = {}
        self._text_digests: dict[str, str] = {}
        self._errors: dict[str, str] = {}
        self._openings: dict[str, tuple[ModelSpec, asyncio.Future[None]]] = {}
        self._closings: set[asyncio.Future[None]] = set()

    @property
    def error(self) -> str | None:
        """Why this gateway cannot open the version that is aimed at."""
        return self._errors.get(self._target)

    @property
    def is_opening(self) -> bool:
        return any(not task.done() and version not in self._errors for version, (_, task) in self._openings.items())

    def is_healthy(self, name: str) -> bool:
        """Return whether the model, or its adapter of that name, has passed its start and can serve."""
        return not self.table.is_starting and any(
            each.is_healthy and name in each.spec.served_names for each in self._versions.values()
        )

    def served(self) -> dict[str, ServedModel]:
        """Return the version for a request that arrives now, under each name that is served.

        Of the versions that can serve, it is the one with the least busy replica, and among equals the target. If none
        can serve, requests wait for the target.
        """
        target = self._versions.get(self._target)
        offered = [each for each in self._versions.values() if each.is_healthy] or ([target] if target else [])
        served: dict[str, ServedModel] = {self.name: Unopened(self.name)}
        for version in sorted(offered, key=lambda each: (-each.least_load, each is target)):
            served |= version.served
        return served

    def update(self, table: RoutingTable) -> None:
        assert table.rollout is not None
        target = table.rollout.target
        self.table, self.name, self._target = table, target.spec.name, target.version
        self.traffic.tally.note_restarts(table.controller, table.restarts)
        self.traffic.tally.has_prefix_cache = target.spec.kv_cache.prefix_cache
        # Adapters that are loaded while serving are left out, so a fault in one never keeps a gateway from its model.
        specs = {version: spec.at_start for version, spec in table.specs.items()}
        for version, (spec, task) in list(self._openings.items()):
            if specs.get(version) != spec:
                task.cancel()
                del self._openings[version]
                self._errors.pop(version, None)
        for version, spec in specs.items():
            if version not in self._openings:
                self._openings[version] = spec, asyncio.ensure_future(self._open(version, spec))
        self._share_table()

    def check(self) -> None:
        """Raise what has gone wrong in the background."""
        for _, task in self._openings.values():
            if task.done():
                task.result()

    async def close(self) -> None:
        for _, task in self._openings.values():
            task.cancel()
        await asyncio.gather(*self._closings, *(version.close() for version in self._versions.values()))

    async def _open(self, version: str, spec: ModelSpec) -> None:
        while True:
            try:
                opened = await asyncio.to_thread(self._open_version, spec)
                self._check_tokenizer(version, opened)
                break
            except ShardlineError as error:
                self._errors[version] = str(error)
            await asyncio.sleep(RETRY_SECONDS)
        self._errors.pop(version, None)
        self._text_digests[version] = opened.text_digest
        self._versions.setdefault(version, RoutedModel(spec, opened.checkpoint, self.traffic)).take_spec(spec)
        self._share_table()

    def _check_tokenizer(self, version: str, opened: Opened) -> None:
        """Refuse a tokenizer that was put under the version's path later, as a gateway that restarts could find."""
        assert self.table.rollout is not None
        for desired in (self.table.rollout.asked, self.table.rollout.proven):
            if desired and desired.version == version and desired.tokenizer not in (None, opened.tokenizer):
                raise ShardlineError(
                    f"The tokenizer of {self.name} has changed since version {version} began. Put the old file back, "
                    "or apply the topology again to roll the new one out."
                )

    def _share_table(self) -> None:
        """Give each version its part of the table. The target is first, since the others may pass it requests."""
        target = self._versions.get(self._target)
        for version, model in sorted(self._versions.items(), key=lambda item: item[1] is not target):
            if (latest := self.table.specs.get(version)) and latest.at_start == model.spec.at_start:
                model.take_spec(latest)
            table = self.table.of_version(version)
            if model is target:
                model.update(table)
            elif target is None:  # An old version is all that this gateway can serve, so it does not let it go yet.
                model.update(replace(table, replicas=tuple(replace(e, is_draining=False) for e in table.replicas)))
            else:
                reads_alike = self._text_digests[version] == self._text_digests[self._target]
                model.update(table, Succession(target if reads_alike else None))
                if version not in self.table.specs:
                    del self._versions[version], self._text_digests[version]
                    self._closings.add(closing := asyncio.ensure_future(model.close()))
                    closing.add_done_callback(self._closings.discard)
