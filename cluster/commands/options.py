"""Flags that several commands share."""

from typing import Annotated

from typer import Option

Tp = Annotated[int | None, Option(help="Ranks that each layer is split over.")]
Pp = Annotated[int | None, Option(help="Pipeline stages.")]
Replicas = Annotated[int | None, Option(help="Copies of the model.")]
Device = Annotated[str | None, Option(help="auto, cuda or cpu. auto takes GPUs where there are any.")]
MaxSeqLen = Annotated[int | None, Option(help="The most tokens in a prompt and its answer together.")]
Quantization = Annotated[
    str | None, Option(help="fp8 or none: what the layers compute in on GPUs.  [default: as they are stored]")
]
KvDtype = Annotated[str | None, Option(help="auto or fp8: what the KV cache is kept in.")]
