"""Controllers and gateways that a Serve config deploys. No command has checked their models, or watches them start."""

import asyncio
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from ray import serve

from shardline.cluster.api.app import warm
from shardline.cluster.control.controller import Controller
from shardline.cluster.control.plan import application_name, plan_replicas
from shardline.cluster.gateway.deployment import Gateway
from shardline.cluster.gateway.following import follow_controller
from shardline.cluster.gateway.model import RoutedModel
from shardline.cluster.generation import Prompt, ServedModel, Unavailable
from shardline.cluster.topology.checks import check_model
from shardline.cluster.topology.problems import spell
from shardline.cluster.topology.spec import ModelSpec, Topology
from shardline.models.errors import InputError, ShardlineError
from shardline.models.hub import open_checkpoint
from shardline.models.replies.dialect import ChatOverrides
from shardline.workers.settings import Device

RETRY_SECONDS = 30.0


class DeclaredController(Controller):
    async def __init__(self, spec: ModelSpec, device: Device) -> None:  # type: ignore[misc]
        """Serve awaits this. It returns once no replica is still loading, so that KubeRay keeps an old cluster in
        service until then."""
        given, wanted = serve.get_replica_context().app_name, application_name(spec.name)
        if given != wanted:
            raise InputError(f"Gateways look for {spec.name} in the application '{wanted}'. Rename '{given}' to that.")
        super().__init__(spec.name, plan_replicas(spec, device), spec.transfer)
        table = await self.table()
        while any(entry.state == "starting" for entry in table.replicas):
            await self.check_health()
            table = await self.table(table.version)


@dataclass(frozen=True)
class Unopened:
    """Implements ServedModel, for a model whose checkpoint the gateway cannot use yet."""

    name: str
    error: str
    max_seq_len: int = 0
    chat_overrides = ChatOverrides()

    @property
    def checkpoint(self) -> NoReturn:
        raise self._refusal()

    def generate(self, prompt: Prompt) -> NoReturn:
        raise self._refusal()

    def describe(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "error": self.error,
            "max_seq_len": self.max_seq_len,
            "precheck": None,
            "transfers": {"completed": 0, "failed": 0},
            "replicas": [],
        }

    def _refusal(self) -> Unavailable:
        return Unavailable(f"{self.name} could not be opened. See /cluster for the reason.")


class DeclaredGateway(Gateway):
    """Serves the models that it can open, and keeps trying the others."""

    def __init__(self, topology: Topology, api_key_env: str | None) -> None:
        api_key = None if api_key_env is None else read_api_key(api_key_env)
        opened = [(spec, _open(spec, topology.waiting_per_gateway)) for spec in topology.models]
        self._unopened = {model.name: model for _, model in opened if isinstance(model, Unopened)}
        usable = tuple(spec for spec in topology.models if spec.name not in self._unopened)
        super().__init__(topology.model_copy(update={"models": usable}), api_key, None)
        for spec in topology.models:
            if spec.name in self._unopened:
                self._tasks.append(asyncio.ensure_future(self._keep_trying(spec, topology.waiting_per_gateway)))

    def models(self) -> Mapping[str, ServedModel]:
        return {**super().models(), **self._unopened}

    def is_healthy(self, name: str) -> bool:
        return name not in self._unopened and super().is_healthy(name)

    async def describe(self) -> dict[str, Any]:
        body = await super().describe()
        body["models"] += [model.describe() for model in self._unopened.values()]
        return body

    async def _keep_trying(self, spec: ModelSpec, max_waiting: int) -> NoReturn:
        while True:
            await asyncio.sleep(RETRY_SECONDS)
            model = await asyncio.to_thread(_open, spec, max_waiting)
            if isinstance(model, RoutedModel):
                break
            self._unopened[spec.name] = model
        del self._unopened[spec.name]
        self._models[spec.name] = model
        await follow_controller(model)


def read_api_key(variable: str) -> str:
    """A secret that did not arrive must not leave the server open."""
    if key := os.environ.get(variable, "").strip():
        return key
    raise InputError(f"api_key_env: {variable} is empty or not set on this node. Set it where Ray is started.")


def _open(spec: ModelSpec, max_waiting: int) -> RoutedModel | Unopened:
    try:
        if problems := check_model(spec):
            return Unopened(spec.name, "\n".join(f"{spell(problem.place)}: {problem.text}" for problem in problems))
        model = RoutedModel(spec, open_checkpoint(spec.checkpoint, spec.revision), max_waiting)
        warm(model)
    except ShardlineError as error:
        return Unopened(spec.name, str(error))
    return model
