"""The service's settings: one typed schema for the config file, the flags, Serve's `args` and live changes."""

import dataclasses
import json
import os
from collections.abc import Callable, Mapping
from dataclasses import field
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from deployments.settings.api import ApiSettings
from deployments.settings.yamlfile import YamlFile
from specdec_core.choices import Runtime
from specdec_core.errors import ConfigError, InvalidRequest
from specdec_core.settings import BatchSettings, ModelName, ModelSettings, SpeculationSettings
from specdec_core.validation import RULES, KeyPath, bad_value, dotted, explain, validated

CONFIG_VERSION = 1
DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"

_RAY_KEYS = {"autoscaling": ("min_replicas", "max_replicas"), "resources": ("num_cpus", "num_gpus", "custom")}

Port = Annotated[int, Field(ge=0, le=65535)]  # 0: a free one
Seconds = Annotated[float, Field(gt=0)]
Text = Annotated[str, Field(min_length=1)]


def _check_address(address: str) -> str:
    host, _, port = address.rpartition(":")
    if not (host and "/" not in host and port.isdecimal() and 0 < int(port) < 65536):
        raise bad_value(f"should be HOST:PORT, not {address!r}")
    return address


def host_and_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def default_state_dir() -> str:
    return os.path.join(os.environ.get("XDG_STATE_HOME") or "~/.local/state", "specdec")


MAY_BE_EMPTY = BeforeValidator(lambda section: {} if section is None else section)  # a heading with no keys under it


class Section(BaseModel):
    model_config = RULES | ConfigDict(frozen=True)


class Resources(Section):
    """What Ray reserves for one replica, or for each of its ranks."""

    num_cpus: float = Field(default=0, ge=0)  # a reservation only; `num_threads` says how many cores a model uses
    num_gpus: float | None = Field(default=None, ge=0)  # None: a share of the GPUs that the cluster has
    custom: dict[str, Annotated[float, Field(gt=0)]] = {}  # Ray's custom resources, which pin it to a worker group

    @field_validator("num_gpus")
    @classmethod
    def _check_one_gpu(cls, num_gpus: float | None) -> float | None:
        if (num_gpus or 0) > 1:
            raise bad_value("is for each rank, so at most 1; a target spans several GPUs by `tensor_parallel`")
        return num_gpus

    def amounts(self) -> dict[str, float]:
        """By Ray's name for each resource."""
        return {"CPU": self.num_cpus, "GPU": self.num_gpus or 0, **self.custom}


class Autoscaling(Section):
    min_replicas: int = Field(default=1, ge=0)
    max_replicas: int = Field(default=1, ge=1)
    sequences_per_replica: float = Field(default=16, gt=0)  # the load that scaling aims for
    upscale_delay_s: float = Field(default=10, ge=0)
    downscale_delay_s: float = Field(default=300, ge=0)

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.max_replicas < self.min_replicas:
            raise bad_value(f"should be at least min_replicas ({self.min_replicas})", "max_replicas")
        return self


@validated
class ReplicaConfig(ModelSettings):
    """A model, and where and how many times it runs."""

    resources: Annotated[Resources, MAY_BE_EMPTY] = field(default_factory=Resources)
    autoscaling: Annotated[Autoscaling, MAY_BE_EMPTY] = field(default_factory=Autoscaling)

    def settings(self) -> ModelSettings:
        return ModelSettings(**{f.name: getattr(self, f.name) for f in dataclasses.fields(ModelSettings)})


@validated
class TargetConfig(ReplicaConfig):
    model: ModelName = DEFAULT_TARGET


@validated
class DraftConfig(ReplicaConfig):
    model: ModelName = "auto"  # or "none"
    address: Annotated[str, AfterValidator(_check_address)] | None = None  # of a `specdec draft`, used instead


class GatewayAutoscaling(Autoscaling):
    sequences_per_replica: float = Field(default=128, gt=0)  # a gateway runs no model, so it carries far more


class GatewayConfig(Section):
    autoscaling: Annotated[GatewayAutoscaling, MAY_BE_EMPTY] = GatewayAutoscaling()
    resources: Annotated[Resources, MAY_BE_EMPTY] = Resources()  # with no custom resource, gateways run on the head
    max_chunks_per_s: float = Field(default=400, gt=0)  # over all its streams; past it, tokens travel together


class LinkConfig(Section):
    """TLS on the draft link. The paths are to PEM files on the nodes."""

    cert_file: Text | None = None  # the draft's certificate
    key_file: Text | None = None  # and its private key
    ca_file: Text | None = None  # what targets check that certificate against
    server_name: Text | None = None  # the name in the certificate, where it is not the draft's address

    @model_validator(mode="after")
    def _check_pair(self) -> Self:
        if bool(self.cert_file) != bool(self.key_file):
            raise bad_value("cert_file and key_file are needed together", "cert_file" if self.cert_file else "key_file")
        return self


class Health(Section):
    stuck_after_s: Seconds = 300  # a replica whose forward has run this long is stuck, not slow
    silent_after_s: Seconds = 15  # one that answers nothing for this long is frozen
    drain_s: Seconds = 600  # how long a stopping replica may take to finish its streams
    wait_for_target_s: Seconds = 600  # how long a request waits while no target replica is up


class ServiceConfig(ApiSettings):
    version: int = CONFIG_VERSION
    runtime: Runtime | None = None  # None: the command's default
    target: Annotated[TargetConfig, MAY_BE_EMPTY] = TargetConfig()
    draft: Annotated[DraftConfig, MAY_BE_EMPTY] = DraftConfig()
    gateway: Annotated[GatewayConfig, MAY_BE_EMPTY] = GatewayConfig()
    batch: Annotated[BatchSettings, MAY_BE_EMPTY] = BatchSettings()
    speculation: Annotated[SpeculationSettings, MAY_BE_EMPTY] = SpeculationSettings()
    http_port: Port = 8000
    grpc_port: Port = 9000
    state_dir: Text = Field(default_factory=default_state_dir)  # a "~" is that of the node that holds it
    link: Annotated[LinkConfig, MAY_BE_EMPTY] = LinkConfig()
    health: Annotated[Health, MAY_BE_EMPTY] = Health()

    @field_validator("version")
    @classmethod
    def _check_version(cls, version: int) -> int:
        if version != CONFIG_VERSION:
            raise bad_value(f"this release of specdec reads version {CONFIG_VERSION}, not {version}")
        return version

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.http_port == self.grpc_port != 0:
            raise bad_value(f"HTTP and gRPC cannot share port {self.http_port}", "grpc_port")
        if self.gateway.autoscaling.min_replicas == 0:
            raise bad_value("only the target and the draft can scale to zero", "gateway", "autoscaling", "min_replicas")
        if self.gateway.resources.num_gpus:
            raise bad_value("a gateway runs no model, so it takes no GPU", "gateway", "resources", "num_gpus")
        for key, unset in (("tensor_parallel", 1), ("head", None), ("chat_template", None)):
            if getattr(self.draft, key) != unset:
                raise bad_value("only a target can have this", "draft", key)
        if self.draft.address and self.draft.model != "auto":
            raise bad_value("the draft server there has its own model; name no draft beside it", "draft", "address")
        if self.runtime == "embedded" and (key_path := self.key_that_needs_ray()):
            raise bad_value("needs Ray, as the embedded runtime has one replica of each; use --runtime ray", *key_path)
        return self

    def key_that_needs_ray(self) -> tuple[str, ...] | None:
        """The first key that asks for scaling or for placement."""
        for name in ("target", "draft", "gateway"):
            section, default = getattr(self, name), type(self).model_fields[name].default
            for group, keys in _RAY_KEYS.items():
                for key in keys if hasattr(section, group) else ():
                    if getattr(getattr(section, group), key) != getattr(getattr(default, group), key):
                        return name, group, key
        return None

    @property
    def own_models(self) -> list[ReplicaConfig]:
        return [self.target, self.draft] if self.has_own_draft else [self.target]

    @property
    def has_own_draft(self) -> bool:
        """Whether the service runs a draft model itself."""
        return self.draft.address is None and self.draft.model != "none"

    @property
    def api(self) -> ApiSettings:
        return ApiSettings(**{name: getattr(self, name) for name in ApiSettings.model_fields})


def parse_config(data: Any, place: Callable[[KeyPath], str] = lambda key_path: "args") -> ServiceConfig:
    """Validate plain data. Each fault gets a line, which begins with what `place` says of its key."""
    try:
        return ServiceConfig.model_validate({} if data is None else data)
    except ValidationError as error:
        lines = ((place(key_path), dotted(key_path), message) for key_path, message in explain(error, ServiceConfig))
        raise ConfigError("\n".join(": ".join(filter(None, line)) for line in lines)) from None


def load_config(path: str | Path | None = None, overrides: Mapping[str, Any] | None = None) -> ServiceConfig:
    """The defaults, then the file, then `overrides` such as {"target.model": ...}, where None is an absent flag."""
    file = None if path is None else YamlFile(path)
    flags = {tuple(key.split(".")): value for key, value in (overrides or {}).items() if value is not None}
    data = None if file is None else file.data
    for key_path, value in flags.items():
        data = _with_value(data, key_path, value)
    return parse_config(
        data,
        lambda key_path: (
            "" if file is None or any(key_path[: len(flag)] == flag for flag in flags) else file.place(key_path)
        ),
    )


def _with_value(data: Any, key_path: tuple[str, ...], value: Any) -> Any:
    if not key_path:
        return value
    if data is None:
        data = {}
    if not isinstance(data, dict):
        return data  # validation names this fault
    return data | {key_path[0]: _with_value(data.get(key_path[0]), key_path[1:], value)}


class _LiveChange(Section):
    speculation: SpeculationSettings


def change_speculation(current: SpeculationSettings, changes: Mapping[str, Any]) -> SpeculationSettings:
    """`current` with some fields changed by a JSON request, under the same rules as the file."""
    merged = {"speculation": dataclasses.asdict(current) | dict(changes)}
    try:
        return _LiveChange.model_validate_json(json.dumps(merged), strict=True).speculation
    except ValidationError as error:
        key_path, message = explain(error, _LiveChange)[0]
        raise InvalidRequest(message, dotted(key_path[1:])) from None
