"""The settings of the APIs: who may call, under which names, and where traces go."""

import ipaddress
import os
import re
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, model_validator

from specdec_core.validation import bad_value

SamplingDefaults = Literal["openai", "model"]

KEY_VARIABLES = {"api_key": "SPECDEC_API_KEY", "admin_key": "SPECDEC_ADMIN_KEY", "metrics_key": "SPECDEC_METRICS_KEY"}
DEFAULT_PORTS = {"http": 80, "https": 443}


def key_from_environment(name: str) -> Any:
    return Field(default_factory=lambda: os.environ.get(KEY_VARIABLES[name]) or None, validate_default=True, repr=False)


def api_keys_from_environment() -> tuple[str, ...]:
    return tuple(key.strip() for key in os.environ.get(KEY_VARIABLES["api_key"], "").split(",") if key.strip())


def is_loopback(host: str) -> bool:
    """Whether this address or name always means this machine."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _check_key(key: str, info: ValidationInfo) -> str:
    """Strip a key, as one from a file often ends in a newline. One that no header can carry would lock everyone out."""
    if not re.fullmatch(r"[!-~]+", key := key.strip()):
        variable = KEY_VARIABLES[str(info.field_name)]
        raise bad_value(f"should be visible ASCII characters with no spaces, here or in {variable}")
    return key


def _check_name(name: str) -> str:
    if not (name := name.strip()) or not name.isprintable():
        raise bad_value(f"should be a name, not {name!r}")
    return name


def _check_origin(text: str) -> str:
    """Rewrite an origin as a browser writes it, since the two are compared letter by letter."""
    if text == "*":
        return text
    form = re.fullmatch(r"([a-z][a-z0-9+.-]*)://([\w.-]+|\[[0-9a-f:.]+\])(?::(\d{1,5}))?/?", text.lower(), re.ASCII)
    if not form:
        raise bad_value(f"should be * or SCHEME://HOST[:PORT], such as http://localhost:3000, not {text!r}")
    scheme, host, port = form.groups()
    return f"{scheme}://{host}" + ("" if port is None or int(port) == DEFAULT_PORTS.get(scheme) else f":{int(port)}")


def _check_host(text: str) -> str:
    """Lower-case a host and drop its port, since only the name in a request's `Host` is compared."""
    form = re.fullmatch(r"(\*|[\w.-]+|\[[0-9a-f:.]+\])(?::\d{1,5})?", text.strip().lower(), re.ASCII)
    if not form:
        raise bad_value(f"should be * or a host's name, such as llm.example.com, not {text!r}")
    return form[1].strip("[]").removesuffix(".")


def _check_url(text: str) -> str:
    parts = urlsplit(text)
    if parts.scheme not in DEFAULT_PORTS or not parts.hostname:
        raise bad_value(f"should be a URL, such as http://localhost:4318, not {text!r}")
    return text


ONE_OR_MANY = BeforeValidator(lambda value: () if value is None else (value,) if isinstance(value, str) else value)

Key = Annotated[str, AfterValidator(_check_key)]
Keys = Annotated[tuple[Key, ...], ONE_OR_MANY]
Hosts = Annotated[tuple[Annotated[str, AfterValidator(_check_host)], ...], ONE_OR_MANY]
ModelNames = Annotated[tuple[Annotated[str, AfterValidator(_check_name)], ...], ONE_OR_MANY]
Origins = Annotated[tuple[Annotated[str, AfterValidator(_check_origin)], ...], ONE_OR_MANY]
Url = Annotated[str, AfterValidator(_check_url)]


class ApiSettings(BaseModel):
    """The top-level config keys that a gateway's APIs read."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    host: str = Field(default="127.0.0.1", min_length=1)
    api_key: Keys = Field(default_factory=api_keys_from_environment, validate_default=True, repr=False)  # one a caller
    admin_key: Key | None = key_from_environment("admin_key")
    metrics_key: Key | None = key_from_environment("metrics_key")
    no_auth: bool = False  # something else guards the service, so callers with no key may come from any machine
    allow_host: Hosts = ()  # names besides localhost by which callers with no key may address it
    served_model_name: ModelNames = ()  # the first is the one that replies give
    allow_origin: Origins = ()
    sampling_defaults: SamplingDefaults = "model"  # for what a request leaves out
    otlp_endpoint: Url | None = None  # None: no traces

    @model_validator(mode="after")
    def _check_access(self) -> Self:
        if not (self.is_loopback or self.api_key or self.no_auth):
            raise bad_value(
                f"{self.host} would serve anyone who can reach this machine, and there is no API key. "
                "Set SPECDEC_API_KEY where the service runs, or give --no-auth if something else guards it",
                "host",
            )
        return self

    @property
    def is_loopback(self) -> bool:
        return is_loopback(self.host)

    @property
    def client_key(self) -> str | None:
        """The key for a client that generates."""
        return next(iter(self.api_key), None)

    @property
    def settings_key(self) -> str | None:
        """The key for a client that both generates and changes settings."""
        return self.admin_key or self.client_key
