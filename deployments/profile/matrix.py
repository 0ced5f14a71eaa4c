"""What a profile compares (settings), and under which conditions (scenarios)."""

import re
from collections.abc import Sequence
from typing import Any, Literal, cast, get_args

from pydantic import BaseModel, field_validator

from deployments.settings.config import ServiceConfig, parse_config
from specdec_core.errors import ConfigError
from specdec_core.settings import Ahead, DrafterName, KvDtype

Factor = Literal["base", "delay", "streams", "context", "kv"]

_SETTING = re.compile(
    r"plain|(?P<policy>fixed:(?P<depth>[1-9][0-9]{0,2})|ladder|auto)"
    rf"(:(?P<drafter>{'|'.join(get_args(DrafterName))}))?(\+(?P<ahead>ahead|turns))?"
)
_AHEAD: dict[str | None, Ahead] = {"ahead": "on", "turns": "off"}
_DRAFTER_PREFERENCE: tuple[DrafterName, ...] = ("model", "head", "mtp", "ngram")
_DEFAULT_SETTINGS = ("plain", "fixed:2", "fixed:4", "ladder", "auto")
_DEFAULT_SETTINGS_UNDER_A_FACTOR = ("plain", "fixed:4", "auto")  # few, since each runs in every scenario
_DEFAULT_SETTINGS_UNDER_DELAY = (*_DEFAULT_SETTINGS_UNDER_A_FACTOR, "auto+ahead", "auto+turns")
_SPELT_OUT_DEFAULTS = {"prefill_chunk": 256, "max_width": 512}  # results of 0.1.0 hold these where ours hold null


class Setting(BaseModel, frozen=True):
    """One way to decode. A peer is another server."""

    name: str
    policy: Literal["plain", "fixed", "ladder", "auto", "peer"]
    depth: int | None = None
    drafter: DrafterName | None = None  # None: every one that the service has
    ahead: Ahead | None = None  # None: as the service is set


class Scenario(BaseModel, frozen=True):
    """The base conditions with at most one factor changed."""

    factor: Factor = "base"
    link_delay_ms: float = 0.0
    num_streams: int = 1
    context_tokens: int = 0  # 0: the prompts as they are
    kv_dtype: KvDtype | None = None  # None: as the service is configured

    @property
    def label(self) -> str:
        return {
            "base": "one stream, no added delay",
            "delay": f"{self.link_delay_ms:g} ms of added link delay",
            "streams": f"{self.num_streams} streams",
            "context": f"{self.context_tokens} tokens of context",
            "kv": f"{self.kv_dtype} KV cache",
        }[self.factor]


class ProfileMatrix(BaseModel, frozen=True):
    """All that defines a run. Stored results are resumed only by an equal matrix."""

    service: dict[str, object]  # the models and their settings, or the URL of a running service
    settings: tuple[str, ...] | None = None  # None: the defaults, and each drafter by itself
    peers: dict[str, str] = {}  # URLs by name
    peer_bodies: dict[str, dict[str, object]] = {}  # what is added to each one's requests
    scenarios: tuple[Scenario, ...] = (Scenario(),)
    prompts_sha256: str
    num_prompts: int
    num_batches: int = 3  # where there are several streams
    max_tokens: int
    temperature: float = 0.0
    seed: int = 0
    chat: bool = True

    @field_validator("service")
    @classmethod
    def _add_newer_keys(cls, service: dict[str, object]) -> dict[str, object]:
        """Results from before a config key existed ran with its default, and must still be resumed."""
        return describe_service(parse_config(service)) if "target" in service else service

    def differences(self, other: "ProfileMatrix") -> list[str]:
        """The fields that keep one run from going on as the other."""
        ours, theirs = self._comparable(), other._comparable()
        return [name for name in ours if ours[name] != theirs[name]]

    def _comparable(self) -> dict[str, Any]:
        fields = self.model_dump()
        batch = fields["service"].get("batch", {})
        batch.update({key: value for key, value in _SPELT_OUT_DEFAULTS.items() if batch.get(key) is None})
        return fields

    def settings_for(self, scenario: Scenario, drafters: Sequence[DrafterName]) -> list[Setting]:
        """The settings of a scenario, on a service that has `drafters`. Plain decoding is always among them."""
        names = self.settings or self._default_settings(scenario, drafters)
        settings = [parse_setting(name, drafters) for name in dict.fromkeys(("plain", *names))]
        if scenario.factor in ("delay", "kv"):  # neither reaches another server
            return settings
        return settings + [Setting(name=name, policy="peer") for name in self.peers]

    def prompts_by_turn(self, scenario: Scenario, num_available: int) -> list[list[int]]:
        """For each turn, the prompts that every setting answers at once."""
        width = scenario.num_streams
        num_turns = self.num_prompts if width == 1 else self.num_batches
        return [[(turn * width + stream) % num_available for stream in range(width)] for turn in range(num_turns)]

    def _default_settings(self, scenario: Scenario, drafters: Sequence[DrafterName]) -> Sequence[str]:
        has_delays = "model" in drafters and any(each.factor == "delay" for each in self.scenarios)
        if scenario.factor == "delay" and has_delays:
            return _DEFAULT_SETTINGS_UNDER_DELAY
        if scenario.factor != "base":
            return _DEFAULT_SETTINGS_UNDER_A_FACTOR
        alone = [f"auto:{drafter}" for drafter in drafters] if len(drafters) > 1 else []
        return [*_DEFAULT_SETTINGS, *alone, *(_DEFAULT_SETTINGS_UNDER_DELAY if has_delays else ())]


def describe_service(config: ServiceConfig) -> dict[str, object]:
    """The settings that bear on speed, as JSON. No secret is among them."""
    return config.model_dump(mode="json", include={"target", "draft", "batch"})


def is_setting(name: str) -> bool:
    return bool(_SETTING.fullmatch(name))


def parse_setting(name: str, drafters: Sequence[DrafterName] = ()) -> Setting:
    match = _SETTING.fullmatch(name)
    if not match:
        raise ConfigError(
            f"--settings: {name!r} is not plain, fixed:N, ladder or auto. "
            "The last three may end in :model, :ngram, :mtp or :head, as in auto:ngram, and then in +ahead or +turns."
        )
    if name == "plain":
        return Setting(name=name, policy="plain", depth=0)
    drafter = cast(DrafterName | None, match["drafter"])
    ahead = _AHEAD.get(match["ahead"])
    if match["policy"] == "auto":
        return Setting(name=name, policy="auto", drafter=drafter, ahead=ahead)
    drafter = drafter or next((each for each in _DRAFTER_PREFERENCE if each in drafters), None)
    if match["depth"]:
        return Setting(name=name, policy="fixed", depth=int(match["depth"]), drafter=drafter, ahead=ahead)
    return Setting(name=name, policy="ladder", drafter=drafter, ahead=ahead)


def vary(
    delays_ms: Sequence[float] = (),
    streams: Sequence[int] = (),
    contexts: Sequence[int] = (),
    kv_dtypes: Sequence[KvDtype] = (),
) -> tuple[Scenario, ...]:
    """One scenario for each value. A delay or context of 0, one stream and the KV type `auto` all name the base."""
    base = Scenario()
    scenarios = [
        *(Scenario(factor="delay", link_delay_ms=delay) if delay else base for delay in delays_ms),
        *(Scenario(factor="streams", num_streams=count) if count > 1 else base for count in streams),
        *(Scenario(factor="context", context_tokens=length) if length else base for length in contexts),
        *(Scenario(factor="kv", kv_dtype=dtype) if dtype != "auto" else base for dtype in kv_dtypes),
    ]
    return tuple(sorted(dict.fromkeys(scenarios or [base]), key=lambda scenario: scenario != base))
