"""specdec chat"""

import sys
from typing import Annotated

from typer import Option

from deployments.cli import flags
from specdec_core.files import decode_text


def command(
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
    system: Annotated[str | None, Option(metavar="TEXT", help="The system prompt.")] = None,
    max_tokens: Annotated[int | None, Option(help="The longest answer.", show_default="no limit")] = None,
    temperature: Annotated[float | None, Option(help="0 is greedy.", show_default="the model's")] = None,
    seed: flags.Seed = None,
    depth: flags.Depth = "auto",
) -> None:
    """Talk with a model in the terminal. From a pipe, each line is a turn."""
    settings = flags.private_config_from(locals())
    from deployments.cli.connection import connect
    from deployments.cli.conversation import Conversation
    from deployments.settings.config import default_state_dir
    from specdec_core.frontend.arguments import make_request

    options = {"max_tokens": max_tokens, "temperature": temperature, "seed": seed, "depth": flags.depth_from(depth)}
    make_request("A turn", options)  # a bad flag is refused before the models load
    piped = None if sys.stdin.isatty() else decode_text(sys.stdin.buffer.read(), "stdin")
    with connect(server, settings) as connection:
        conversation = Conversation(connection, system, options)
        if piped is None:
            conversation.talk(settings.state_dir if settings else default_state_dir())
        else:
            conversation.answer_each(piped.split("\n"))
