"""What can be found wrong before a model loads, while an error still takes seconds and not minutes."""

import dataclasses
import errno
import os
import socket
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Protocol

from deployments.settings.config import LinkConfig, ServiceConfig
from specdec_core.errors import ConfigError
from specdec_core.files import read_text


class Progress(Protocol):
    """Told how a start is going."""

    def step(self, message: str) -> None:
        """What is being waited for now."""

    def note(self, message: str) -> None:
        """Something that the user should still see afterwards."""


class NoProgress(Progress):
    def step(self, message: str) -> None:
        pass

    def note(self, message: str) -> None:
        pass


def check_machine(config: ServiceConfig) -> ServiceConfig:
    """Check the ports, folders and files. The result has real ports in place of 0, and an absolute state folder."""
    link_token(config)
    check_link_files(config.link)
    with ExitStack() as held:  # held together, so that two free ports differ
        http = held.enter_context(listen(config.host, config.http_port, "--http-port"))
        grpc = held.enter_context(listen(config.host, config.grpc_port, "--grpc-port"))
        ports = {"http_port": http.getsockname()[1], "grpc_port": grpc.getsockname()[1]}
    return config.model_copy(update=ports | {"state_dir": _writable_folder(config.state_dir)})


def link_token(config: ServiceConfig) -> str | None:
    """The token in SPECDEC_LINK_TOKEN, or None where each draft replica may draw its own."""
    token = os.environ.get("SPECDEC_LINK_TOKEN", "").strip()
    if config.draft.address and not token:
        raise ConfigError(f"set SPECDEC_LINK_TOKEN to the token of the `specdec draft` at {config.draft.address}")
    return token or None


def reserve_http_port(config: ServiceConfig) -> socket.socket:
    """Keep the port from another start until Serve listens on it, which a download may put off for minutes.

    Serve sets SO_REUSEADDR, which a restart needs, only together with SO_REUSEPORT. So it would share the port in
    silence with a service that passed `check_machine` meanwhile. This socket lets Serve in and fails that check.
    """
    with ExitStack() as on_failure, _explained(config.host, config.http_port, "--http-port"):
        reserved = on_failure.enter_context(socket.socket(_family(config.host)))
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # past the last run's closed connections
        reserved.bind((config.host, config.http_port))
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        on_failure.pop_all()
        return reserved


def check_link_files(link: LinkConfig) -> None:
    for name in ("cert_file", "key_file", "ca_file"):
        if (path := getattr(link, name)) and not os.access(os.path.expanduser(path), os.R_OK):
            raise ConfigError(f"link.{name}: cannot read {path}")


def listen(host: str, port: int, flag: str) -> socket.socket:
    with _explained(host, port, flag):
        return socket.create_server((host, port), family=_family(host))


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


@contextmanager
def _explained(host: str, port: int, flag: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise ConfigError(f"port {port} is in use; choose another with {flag}") from None
        if error.errno == errno.EACCES:
            raise ConfigError(f"this user may not listen on port {port}; choose another with {flag}") from None
        raise ConfigError(f"cannot listen on {host!r}: it is not an address of this machine; check --host") from None


def _writable_folder(name: str) -> str:
    folder = Path(name).expanduser().absolute()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"cannot make the state folder {folder}: {error.strerror}") from None
    if not os.access(folder, os.W_OK):
        raise ConfigError(f"cannot write to the state folder {folder}; choose another with --state-dir")
    return str(folder)


def check_models(config: ServiceConfig, progress: Progress, *, download: bool) -> ServiceConfig:
    """Find both models and compare their tokenizers, then fetch the weights.

    The result names the chosen draft, and the commit of each model, so that no replica has to ask the hub.
    """
    progress.step(f"Looking up {config.target.model}")
    from specdec_core.models.checkpoint import fetch, pinned
    from specdec_core.models.heads import fetch_head
    from specdec_core.models.pairing import choose_draft
    from specdec_core.text.model import TextModel

    checkpoint = fetch(config.target.settings(), weights=False)
    target, draft = pinned(config.target, checkpoint), config.draft
    _ = checkpoint.tokenizer  # or a fault in it would show only in the replicas, and each would convert it
    if target.chat_template:
        TextModel(checkpoint, chat_template=read_text(target.chat_template))  # which refuses one that does not compile
        target = dataclasses.replace(target, chat_template=str(Path(target.chat_template).expanduser().absolute()))
    for note in checkpoint.notes:
        progress.note(note)
    if draft.address:
        progress.note(f"Drafting on the server at {draft.address}.")
    else:
        choice = choose_draft(checkpoint, draft.settings())
        progress.note(choice.reason)
        target, draft = choice.with_head(target), choice.settings(draft)
    config = config.model_copy(update={"target": target, "draft": draft})
    fetch_head(checkpoint, target, weights=download)
    for model in config.own_models if download else ():
        progress.step(f"Fetching {model.model}")
        fetch(model.settings())
    return config


def check_resources(config: ServiceConfig, available: Mapping[str, float]) -> None:
    """Refuse a config that needs resources which this machine's Ray lacks, since Serve would wait for ever."""
    needed: dict[str, float] = defaultdict(float)
    for model in config.own_models:
        for name, amount in model.resources.amounts().items():
            needed[name] += amount * max(model.autoscaling.min_replicas, 1) * model.tensor_parallel
    for name, amount in config.gateway.resources.amounts().items():
        needed[name] += amount * config.gateway.autoscaling.min_replicas
    target = config.target
    takes_gpus = target.resources.num_gpus is None and target.device != "cpu" and available.get("GPU")
    if takes_gpus and target.tensor_parallel > 1:
        needed["GPU"] += target.tensor_parallel
    for name, amount in needed.items():
        if round(amount, 4) > available.get(name, 0):
            raise ConfigError(
                f"the config's `resources` need {amount:g} {name}, and this machine has {available.get(name, 0):g}; "
                "lower them, or name a cluster with --ray-address"
            )
