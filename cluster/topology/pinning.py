"""Fixes the commit of a Hub model as it is deployed, so that a replica that is rebuilt later loads the same weights."""

from shardline.cluster.topology.spec import ModelSpec, Topology
from shardline.models.hub import hub_commit


def pin_model(model: ModelSpec) -> ModelSpec:
    return model.model_copy(update={"revision": hub_commit(model.checkpoint, model.revision)})


def pin_topology(topology: Topology) -> Topology:
    return topology.model_copy(update={"models": tuple(map(pin_model, topology.models))})
