"""Flags that several commands take. None stands for a flag that was not given."""

from typing import Annotated

from typer import Option

Target = Annotated[
    str | None,
    Option(metavar="MODEL", help="The model to serve: a hub id, a folder, FILE.gguf or REPO:QUANT.", show_default="SmolLM2-1.7B-Instruct"),
]
Draft = Annotated[
    str | None,
    Option(metavar="MODEL|auto|none", help="The model that drafts for it.", show_default="auto"),
]
