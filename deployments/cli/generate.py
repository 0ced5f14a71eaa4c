"""specdec generate"""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from deployments.cli.flags import Draft, Target, TargetQuantization, TensorParallel
from deployments.cli.terminal import TerminalProgress, console, started_service
from specdec_core.errors import ConfigError, InvalidRequest
from specdec_core.files import decode_text

if TYPE_CHECKING:
    from specdec_core.client import Client, GenerateReply, Options
    from specdec_core.settings import ModelSettings


def command(
    prompt: Annotated[str, Argument(help="Sent as a chat turn if the model has a template. `-` reads stdin.")],
    server: Annotated[
        str | None, Option(metavar="HOST:PORT", help="The gRPC port of a running service. Without it, one is started.")
    ] = None,
    target: Target = None,
    draft: Draft = None,
    quantization: TargetQuantization = None,
    tensor_parallel: TensorParallel = None,
    max_tokens: Annotated[int, Option(help="The longest answer.")] = 256,
    temperature: Annotated[float, Option(help="0 is greedy.")] = 0.0,
    seed: Annotated[int | None, Option(help="One seed gives one text.", show_default="random")] = None,
    depth: Annotated[str, Option(metavar="N|auto", help="Draft tokens a round; 0 is plain decoding.")] = "auto",
) -> None:
    """Stream an answer to stdout, and its figures to stderr."""
    from deployments.settings.config import load_config
    from specdec_core.client import Client

    if server and (target or draft or quantization or tensor_parallel):
        raise ConfigError(
            "--server has its own models; leave out --target, --draft, --quantization and --tensor-parallel"
        )
    prompt = decode_text(sys.stdin.buffer.read() if prompt == "-" else os.fsencode(prompt), "prompt")
    if not prompt.strip():
        raise InvalidRequest("is empty", "prompt")
    options: Options = {"max_tokens": max_tokens, "temperature": temperature, "seed": seed, "depth": _depth(depth)}
    models = {
        "target.model": target,
        "target.quantization": quantization,
        "target.tensor_parallel": tensor_parallel,
        "draft.model": draft,
    }
    config = load_config(None, models | {"http_port": 0, "grpc_port": 0})
    with ExitStack() as stack:
        if server is None:
            _check_request(config.target.settings(), prompt, options)
            os.environ.update(no_grpc_proxy=config.host)  # a proxy that is set for the model hub cannot reach it
            server = stack.enter_context(started_service(config)).grpc_address
        client = stack.enter_context(Client(server, api_key=config.client_key))
        _show(_replies(client, prompt, options))


def _depth(text: str) -> int | None:
    if text != "auto" and not text.isdecimal():
        raise ConfigError(f"--depth should be auto or a whole number from 0 up, not {text!r}")
    return None if text == "auto" else int(text)


def _check_request(target: "ModelSettings", prompt: str, options: "Options") -> None:
    """The gateway's own checks, made before the models take their time to load."""
    from deployments.api.common.model import ServedModel
    from specdec_core.frontend.arguments import make_request
    from specdec_core.frontend.job import prepare

    chat = make_request(_as_chat(prompt), options)
    with TerminalProgress() as progress:
        progress.step("Checking the prompt")
        model = ServedModel(target)
    try:
        prepare(chat, model)
    except InvalidRequest as error:
        _reraise_unless_no_template(error)
        prepare(make_request(prompt, options), model)


def _as_chat(prompt: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": prompt}]


def _reraise_unless_no_template(error: InvalidRequest) -> None:
    if "no chat template" not in str(error):
        raise InvalidRequest(re.sub(r"^messages:", "prompt:", str(error))) from None


def _replies(client: "Client", prompt: str, options: "Options") -> Iterator["GenerateReply"]:
    try:
        yield from client.stream(_as_chat(prompt), **options)
    except InvalidRequest as error:
        _reraise_unless_no_template(error)
        yield from client.stream(prompt, **options)


def _show(replies: Iterator["GenerateReply"]) -> None:
    for reply in replies:
        console.print(reply.reasoning, end="", style="dim")
        print(reply.text, end="", flush=True)
        if reply.HasField("usage"):
            print(flush=True)
            console.print(figures(reply), style="dim")


def figures(last: "GenerateReply") -> str:
    metrics, rounds = last.metrics, last.metrics.speculative_decoding
    cut = " (cut off by --max-tokens)" if last.finish_reason == "length" else ""
    parts = [f"{last.usage.completion_tokens} tokens{cut}", f"first token in {metrics.time_to_first_token_ms:.0f} ms"]
    if metrics.HasField("decode_tokens_per_second"):
        parts.append(f"{metrics.decode_tokens_per_second:.1f} tokens/s")
    if rounds.num_draft_tokens:
        counts = f"{rounds.num_accepted_draft_tokens} of {rounds.num_draft_tokens} drafted"
        parts.append(f"acceptance {rounds.draft_acceptance_rate:.0%} ({counts})")
    else:
        parts.append("no acceptance (nothing drafted)")
    return ", ".join([*parts, f"depth {rounds.mean_depth:.1f} (at most {rounds.max_depth})"])
