"""Flags that several commands take, and the config keys that flags set. None stands for a flag that was not given."""

import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from specdec_core.choices import KvDtype, Quantization, Runtime
from specdec_core.errors import ConfigError

if TYPE_CHECKING:
    from deployments.settings.config import ServiceConfig

MODEL_FORMS = "a hub id, a folder, FILE.gguf, ollama:NAME, or REPO:QUANT for one GGUF file of a hub repository"

Target = Annotated[
    str | None,
    Option(metavar="MODEL", help=f"The model to serve: {MODEL_FORMS}.", show_default="SmolLM2-1.7B-Instruct"),
]
Draft = Annotated[
    str | None,
    Option(
        metavar="MODEL|auto|self|none",
        help="The model or the head that drafts for it, named likewise.",
        show_default="auto",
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
ContextLength = Annotated[
    int | None, Option(metavar="N", help="The most tokens of prompt and answer together.", show_default="the model's")
]
Threads = Annotated[int | None, Option(metavar="N", help="CPU threads for each model.", show_default="every core")]
TargetKvDtype = Annotated[KvDtype | None, Option(help="The type of the target's KV cache.", show_default="auto")]
ChatTemplate = Annotated[str | None, Option(metavar="FILE", help="A Jinja chat template, in place of the model's.")]
ConfigFile = Annotated[Path | None, Option(metavar="FILE", help="Settings in YAML. Flags override them.")]
OwnRuntime = Annotated[
    Runtime | None, Option(help="Run the models in this process, or on Ray Serve.", show_default="embedded")
]
Server = Annotated[
    str | None,
    Option(
        "--server", "--url", metavar="URL", help="A running service, as `serve` prints it. Without it, one is started."
    ),
]
Seed = Annotated[int | None, Option(help="One seed gives one text.", show_default="random")]
Depth = Annotated[str, Option(metavar="N|auto", help="Draft tokens a round; 0 is plain decoding.")]

# By the name of a command's parameter.
CONFIG_KEYS = {
    "target": ["target.model"],
    "quantization": ["target.quantization"],
    "tensor_parallel": ["target.tensor_parallel"],
    "context_length": ["target.context_length"],
    "kv_dtype": ["target.kv_dtype"],
    "chat_template": ["target.chat_template"],
    "threads": ["target.num_threads", "draft.num_threads"],
    "draft": ["draft.model"],
    "draft_address": ["draft.address"],
}


def config_from(parameters: Mapping[str, Any]) -> "ServiceConfig":
    """The config of a command, from its `locals()`. A parameter that is named as a top-level key sets that key."""
    from deployments.settings.config import load_config

    overrides = {key: parameters[name] for name, keys in _given(parameters).items() for key in keys}
    return load_config(parameters.get("config"), overrides)


def private_config_from(parameters: Mapping[str, Any]) -> "ServiceConfig | None":
    """The config of a service that a command starts for itself alone, or None if it was given `--server`."""
    if parameters["server"]:
        if given := [*_given(parameters), *(["config"] if parameters["config"] else [])]:
            flags = ", ".join(f"--{name.replace('_', '-')}" for name in given)
            raise ConfigError(f"--server has its own models and settings; leave out {flags}")
        return None
    key = secrets.token_hex(16)  # the machine may have other users
    config = config_from({**parameters, "host": "127.0.0.1", "http_port": 0, "grpc_port": 0, "api_key": key})
    if config.runtime is None and config.key_that_needs_ray() is None:
        return config.model_copy(update={"runtime": "embedded"})
    return config


def depth_from(text: str) -> int | None:
    if text == "auto":
        return None
    if not text.isdecimal():
        raise ConfigError(f"--depth should be auto or a whole number from 0 up, not {text!r}")
    return int(text)


def _given(parameters: Mapping[str, Any]) -> dict[str, list[str]]:
    """The config keys of each flag that was given."""
    from deployments.settings.config import ServiceConfig

    known = {name: [name] for name in ServiceConfig.model_fields} | CONFIG_KEYS
    return {name: keys for name, keys in known.items() if parameters.get(name) is not None}
