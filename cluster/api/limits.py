"""The limits on what clients may ask of a gateway."""

from typing import Self

from shardline.cluster.topology import spec


class ApiLimits(spec.Limits):
    """The limits of a topology file, and those that it has no key for."""

    unknown_parameters: spec.UnknownParameters = "ignore"
    cors_origins: tuple[str, ...] = ()
    image_hosts: tuple[str, ...] = ()
    choices: int = 2048
    """The most choices in a request, which is its prompts times `n`."""
    silent_seconds: float = 15.0
    """The longest that a stream stays silent, since proxies cut idle connections."""

    @classmethod
    def of(cls, config: spec.GatewayConfig) -> Self:
        others = config.model_dump(include={"unknown_parameters", "cors_origins", "image_hosts"})
        return cls(**dict(config.limits), **others)
