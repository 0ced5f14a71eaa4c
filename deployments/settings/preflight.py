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

from deployments.settings.config import LinkConfig, ReplicaConfig, ServiceConfig
from specdec_core.errors import ConfigError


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
    if config.draft.address and not os.environ.get("SPECDEC_LINK_TOKEN", "").strip():
        raise ConfigError("a draft address needs SPECDEC_LINK_TOKEN, set to the token of that `specdec draft`")
    check_link_files(config.link)
    with ExitStack() as held:  # held together, so that two free ports differ
        http = held.enter_context(listen(config.host, config.http_port, "--http-port"))
        grpc = held.enter_context(listen("", config.grpc_port, "--grpc-port"))  # Serve binds every interface for it
        ports = {"http_port": http.getsockname()[1], "grpc_port": grpc.getsockname()[1]}
    return config.model_copy(update=ports | {"state_dir": _writable_folder(config.state_dir)})


def reserve_ports(config: ServiceConfig) -> ExitStack:
    """Keep the ports from another start until Serve listens on them, which a download may put off for minutes.

    Serve sets SO_REUSEADDR, which a restart needs, only together with SO_REUSEPORT. So it would share a port in
    silence with a service that passed `check_machine` meanwhile. These sockets let Serve in and fail that check.
    """
    with ExitStack() as held:
        for host, port in ((config.host, config.http_port), ("", config.grpc_port)):
            reserved = held.enter_context(socket.socket(_family(host)))
            reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # past the last run's closed connections
            with _explained(host, port, "--http-port" if host else "--grpc-port"):
                reserved.bind((host, port))
            reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
            reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        return held.pop_all()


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

    target = fetch(config.target.settings(), weights=False)
    _ = target.tokenizer  # or a fault in it would show only in the replicas, and each would convert it
    models: dict[str, ReplicaConfig] = {"target": pinned(config.target, target)}
    for note in target.notes:
        progress.note(note)
    if config.draft.address:
        progress.note(f"Drafting on the server at {config.draft.address}.")
    else:
        choice = choose_draft(target, config.draft.settings())
        progress.note(choice.reason)
        models["target"] = choice.with_head(models["target"])
        if choice.checkpoint:
            models["draft"] = pinned(config.draft, choice.checkpoint)
        else:
            config = config.model_copy(update={"draft": dataclasses.replace(config.draft, model="none")})
    fetch_head(target, models["target"], weights=download)
    for model in models.values() if download else ():
        progress.step(f"Fetching {model.model}")
        fetch(model.settings())
    return config.model_copy(update=models)


def check_resources(config: ServiceConfig, available: Mapping[str, float]) -> None:
    """Serve would wait for ever for resources that this machine's Ray does not have."""
    has_draft = config.draft.model != "none" and config.draft.address is None
    needed: dict[str, float] = defaultdict(float)
    for model in [config.target, config.draft] if has_draft else [config.target]:
        each = {"CPU": model.resources.num_cpus, "GPU": model.resources.num_gpus or 0, **model.resources.custom}
        for name, amount in each.items():
            needed[name] += amount * max(model.autoscaling.min_replicas, 1) * model.tensor_parallel
    if config.target.resources.num_gpus is None and config.target.device != "cpu" and available.get("GPU"):
        needed["GPU"] += config.target.tensor_parallel * (config.target.tensor_parallel > 1)
    for name, amount in needed.items():
        if round(amount, 4) > available.get(name, 0):
            raise ConfigError(
                f"the config's `resources` need {amount:g} {name}, and this machine has {available.get(name, 0):g}; "
                "lower them, or name a cluster with --ray-address"
            )
