"""specdec generate"""

import os
import re
import sys
from collections.abc import Callable
from contextlib import closing
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from deployments.cli import flags
from deployments.cli.answer import AnswerPrinter
from deployments.cli.terminal import TerminalProgress, console
from specdec_core.errors import InvalidRequest
from specdec_core.files import decode_text, read_text

if TYPE_CHECKING:
    from deployments.cli.connection import Prompt
    from deployments.settings.config import ServiceConfig

# Over HTTP the checkpoint's own defaults would fill these, and `--temperature 0` would not be plain greedy decoding.
NO_FILTERS = {"top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}


def command(
    prompt: Annotated[str, Argument(help="Sent as a chat turn if the model has a template. `-` reads stdin.")],
    server: flags.Server = None,
    target: flags.Target = None,
    draft: flags.Draft = None,
    quantization: flags.TargetQuantization = None,
    tensor_parallel: flags.TensorParallel = None,
    context_length: flags.ContextLength = None,
    threads: flags.Threads = None,
    kv_dtype: flags.TargetKvDtype = None,
    chat_template: flags.ChatTemplate = None,
    config: flags.ConfigFile = None,
    runtime: flags.OwnRuntime = None,
    max_tokens: Annotated[int, Option(help="The longest answer.")] = 256,
    temperature: Annotated[float, Option(help="0 is greedy.")] = 0.0,
    seed: flags.Seed = None,
    depth: flags.Depth = "auto",
) -> None:
    """Stream an answer to stdout, and its figures to stderr."""
    settings = flags.private_config_from(locals())
    from deployments.cli.connection import connect

    prompt = decode_text(sys.stdin.buffer.read() if prompt == "-" else os.fsencode(prompt), "prompt")
    if not prompt.strip():
        raise InvalidRequest("is empty", "prompt")
    options = {"max_tokens": max_tokens, "temperature": temperature, "seed": seed, "depth": flags.depth_from(depth)}
    if settings:
        _check_request(settings, prompt, options)
    with connect(server, settings) as connection:

        def ask(prompt: "Prompt") -> None:
            answer = AnswerPrinter()
            with closing(connection.stream(prompt, options | NO_FILTERS)) as chunks:
                answer.show(chunks)
            console.print(answer.figures(), style="dim")

        _as_chat_or_text(prompt, ask)


def _check_request(settings: "ServiceConfig", prompt: str, options: dict[str, Any]) -> None:
    """Make the gateway's own checks, before the models take their time to load."""
    from specdec_core.frontend.arguments import make_request
    from specdec_core.frontend.job import prepare
    from specdec_core.models.checkpoint import fetch
    from specdec_core.text.model import TextModel

    make_request(prompt, options)
    with TerminalProgress() as progress:
        progress.step(f"Looking up {settings.target.model}")
        template = settings.target.chat_template
        model = TextModel(
            fetch(settings.target.settings(), weights=False), chat_template=template and read_text(template)
        )
    _as_chat_or_text(prompt, lambda either: prepare(make_request(either, options), model))


def _as_chat_or_text(prompt: str, use: Callable[["Prompt"], object]) -> None:
    try:
        use([{"role": "user", "content": prompt}])
    except InvalidRequest as error:
        if "no chat template" not in str(error):
            raise InvalidRequest(re.sub(r"^messages:", "prompt:", str(error))) from None
        use(prompt)
