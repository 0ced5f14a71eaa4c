"""Flags that several commands take. None stands for a flag that was not given."""

from typing import Annotated

from typer import Option

from specdec_core.choices import Quantization

MODEL_FORMS = "a hub id, a folder, FILE.gguf, or REPO:QUANT for one GGUF file of a hub repository"

Target = Annotated[
    str | None,
    Option(metavar="MODEL", help=f"The model to serve: {MODEL_FORMS}.", show_default="SmolLM2-1.7B-Instruct"),
]
Draft = Annotated[
    str | None,
    Option(
        metavar="MODEL|auto|none", help="The model or the head that drafts for it, named likewise.", show_default="auto"
    ),
]
TargetQuantization = Annotated[
    Quantization | None,
    Option(help="Quantise the target's weights at load. auto keeps them as stored.", show_default="auto"),
]
TensorParallel = Annotated[
    int | None,
    Option(metavar="N", min=1, help="Share the target among this many GPUs, or processes on a CPU.", show_default="1"),
]
