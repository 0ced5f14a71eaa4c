"""The settings of the APIs: who may call, under which names, and where traces go."""

import ipaddress
import os
import re
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo

from deployments.settings.errors import bad_value

SamplingDefaults = Literal["openai", "model"]

KEY_VARIABLES = {"api_key": "SPECDEC_API_KEY", "admin_key": "SPECDEC_ADMIN_KEY", "metrics_key": "SPECDEC_METRICS_KEY"}
DEFAULT_PORTS = {"http": 80, "https": 443}


def key_from_environment(name: str) -> Any:
    return Field(default_factory=lambda: os.environ.get(KEY_VARIABLES[name]) or None, validate_default=True, repr=False)


def _check_key(key: str, info: ValidationInfo) -> str:
    """A key that no header can carry would lock every client out. One read from a file often ends in a newline."""
    if not re.fullmatch(r"[!-~]+", key := key.strip()):
        variable = KEY_VARIABLES[str(info.field_name)]
        raise bad_value(f"should be visible ASCII characters with no spaces, here or in {variable}")
    return key


def _check_name(name: str) -> str:
    if not (name := name.strip()) or not name.isprintable():
        raise bad_value(f"should be a name, not {name!r}")
    return name


def _check_origin(text: str) -> str:
    """As a browser writes it, since the two are compared letter by letter."""
    if text == "*":
        return text
    form = re.fullmatch(r"([a-z][a-z0-9+.-]*)://([\w.-]+|\[[0-9a-f:.]+\])(?::(\d{1,5}))?/?", text.lower(), re.ASCII)
    if not form:
        raise bad_value(f"should be * or SCHEME://HOST[:PORT], such as http://localhost:3000, not {text!r}")
    scheme, host, port = form.groups()
    return f"{scheme}://{host}" + ("" if port is None or int(port) == DEFAULT_PORTS.get(scheme) else f":{int(port)}")


def _check_url(text: str) -> str:
    parts = urlsplit(text)
    if parts.scheme not in DEFAULT_PORTS or not parts.hostname:
        raise bad_value(f"should be a URL, such as http://localhost:4318, not {text!r}")
    return text


ONE_OR_MANY = BeforeValidator(lambda value: () if value is None else (value,) if isinstance(value, str) else value)

Key = Annotated[str, AfterValidator(_check_key)]
ModelNames = Annotated[tuple[Annotated[str, AfterValidator(_check_name)], ...], ONE_OR_MANY]
Origins = Annotated[tuple[Annotated[str, AfterValidator(_check_origin)], ...], ONE_OR_MANY]
Url = Annotated[str, AfterValidator(_check_url)]


class ApiSettings(BaseModel):
    """The top-level config keys that a gateway's APIs read."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    host: str = Field(default="127.0.0.1", min_length=1)
    api_key: Key | None = key_from_environment("api_key")
    admin_key: Key | None = key_from_environment("admin_key")
    metrics_key: Key | None = key_from_environment("metrics_key")
    served_model_name: ModelNames = ()  # the first is the one that replies give
    allow_origin: Origins = ()
    sampling_defaults: SamplingDefaults = "openai"  # for what a request leaves out
    otlp_endpoint: Url | None = None  # None: no traces

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    @property
    def settings_key(self) -> str | None:
        """The key for a client that both generates and changes settings."""
        return self.admin_key or self.api_key
