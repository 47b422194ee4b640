"""Flags that several commands share."""

from typing import Annotated

from typer import Option

Quantization = Annotated[
    str | None, Option(help="fp8 or none: what the layers compute in on GPUs.  [default: as they are stored]")
]
KvDtype = Annotated[str | None, Option(help="auto or fp8: what the KV cache is kept in.")]
