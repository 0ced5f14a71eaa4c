"""Runs a matrix: a service for each KV precision, a warm-up for each scenario, then the settings in turns."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path

from deployments.profile.client import CallFailed, Endpoint, Json, Server
from deployments.profile.matrix import Scenario, Setting
from deployments.profile.prompts import WARM_UP_PROMPTS, Prompt, filler
from deployments.profile.results import Results, Series, Trial, TrialGroup
from deployments.profile.turns import rotated, time_batch
from deployments.settings.preflight import NoProgress, Progress
from specdec_core.errors import ConfigError, SpecdecError, Unavailable
from specdec_core.settings import DrafterName, KvDtype

_AUTO = Setting(name="auto", policy="auto")
_FIRST_USE_TOKENS = 12  # enough to run each setting's code, and load a peer's weights, before either is timed
WARM_UP_TOKENS = 32  # in each unmeasured answer: enough rounds for the controller to learn from
_LINK_TIMEOUT_S = 60.0
_POLL_S = 0.25
_FILLER_CHARS_PER_TOKEN = 8  # more than any tokenizer needs, so that there is always enough to cut from


@dataclass(frozen=True, kw_only=True)
class ProfileRun:
    results: Results
    path: Path
    prompts: Sequence[Prompt]
    start_service: Callable[[KvDtype | None], AbstractContextManager[Endpoint]]
    peers: Mapping[str, Endpoint] = field(default_factory=dict)
    warm_up_s: float
    timeout_s: float
    progress: Progress = field(default_factory=NoProgress)


def run_matrix(run: ProfileRun) -> None:
    """Measure whatever the results still lack, saving after every trial."""
    for kv_dtype in dict.fromkeys(series.scenario.kv_dtype for series in run.results.series):
        pending = [each for each in run.results.series if each.scenario.kv_dtype == kv_dtype and _is_pending(run, each)]
        if not pending:
            continue
        try:
            run.progress.step("Reaching the service")
            with run.start_service(kv_dtype) as endpoint:
                asyncio.run(_Session(run, endpoint).measure(pending))
        except SpecdecError as error:
            for series in pending:
                series.error = str(error) if _is_pending(run, series) else None
        run.results.save(run.path)


def _is_pending(run: ProfileRun, series: Series) -> bool:
    num_turns = len(run.results.matrix.prompts_by_turn(series.scenario, len(run.prompts)))
    return len(series.turns) < num_turns or not all(_is_whole(series, turn) for turn in series.turns)


def _is_whole(series: Series, turn: TrialGroup) -> bool:
    """Whether every setting has run. If not, all run again, so that no ratio pairs trials across a pause."""
    return len(turn.trials) == len(series.settings) and turn.trials["plain"].error is None


class _Session:
    """The measurements on one running service."""

    def __init__(self, run: ProfileRun, endpoint: Endpoint) -> None:
        self._run = run
        self._matrix = run.results.matrix
        self._service = Server(endpoint, run.timeout_s)
        self._peers = {name: Server(peer, run.timeout_s) for name, peer in run.peers.items()}
        self._drafters: list[DrafterName] = []
        self._used: set[str] = set()

    async def measure(self, pending: Sequence[Series]) -> None:
        async with contextlib.AsyncExitStack() as stack:
            for server in (self._service, *self._peers.values()):
                stack.push_async_callback(server.close)
            status = await self._wait_for_link()
            self._drafters = status["drafters"]
            if "url" in self._matrix.service:  # it was running before, and goes on afterwards
                stack.push_async_callback(self._restore, status["settings"])
            for series in pending:
                _check_same_models(series.status, status)
                series.error = None
                if not series.turns:  # a resumed run keeps the defaults of the version that began it
                    series.settings = self._matrix.settings_for(series.scenario, self._drafters)
                await self._measure_series(series)

    async def _wait_for_link(self) -> Json:
        """Return the status once the draft is linked. A service is ready before that, but lists no draft model."""
        end_s = time.monotonic() + _LINK_TIMEOUT_S
        while not is_linked(status := await self._service.call("/v1/speculation")):
            if time.monotonic() > end_s:
                raise Unavailable(f"the targets were not linked to their draft within {_LINK_TIMEOUT_S:g} s")
            await asyncio.sleep(_POLL_S)
        return status

    async def _restore(self, settings: Json) -> None:
        try:
            await self._service.call("/v1/speculation", settings)
        except CallFailed as error:
            self._run.progress.note(f"Warning: the service's settings were not restored to {settings}: {error}")

    async def _measure_series(self, series: Series) -> None:
        scenario, settings = series.scenario, series.settings
        await self._warm_up(scenario, settings)
        for number, indices in enumerate(self._matrix.prompts_by_turn(scenario, len(self._run.prompts))):
            if number < len(series.turns) and _is_whole(series, series.turns[number]):
                continue
            prompts = [await self._lengthen(self._run.prompts[index], scenario, seed=index) for index in indices]
            turn = TrialGroup(prompt_indices=indices, categories=[prompt.category for prompt in prompts])
            series.turns[number : number + 1] = [turn]
            for setting in rotated(settings, number):
                self._run.progress.step(f"{scenario.label}: turn {number + 1}, {setting.name}")
                trial = await self._trial(scenario, setting, prompts, self._matrix.max_tokens)
                if setting.policy != "peer" and trial.error is None:
                    await self._note_status(series, trial)
                turn.trials[setting.name] = trial
                self._run.results.save(self._run.path)

    async def _warm_up(self, scenario: Scenario, settings: Sequence[Setting]) -> None:
        """Use each setting once, then give the controller unmeasured traffic under the scenario's conditions."""
        self._run.progress.step(f"{scenario.label}: warming up")
        prompts = itertools.cycle(WARM_UP_PROMPTS)
        for setting in settings:
            if setting.name not in self._used:
                self._used.add(setting.name)
                await self._trial(scenario, setting, [next(prompts)], _FIRST_USE_TOKENS)
        end_s = time.monotonic() + self._run.warm_up_s
        while time.monotonic() < end_s:
            batch = [await self._lengthen(next(prompts), scenario, seed=-1) for _ in range(scenario.num_streams)]
            if (await self._trial(scenario, _AUTO, batch, WARM_UP_TOKENS)).error:
                return  # the measured trials will meet the same fault, and report it

    async def _trial(self, scenario: Scenario, setting: Setting, prompts: Sequence[Prompt], max_tokens: int) -> Trial:
        if setting.drafter and setting.drafter not in self._drafters:  # the service would decode plain instead
            return Trial(error=f"the service has no {setting.drafter} drafter")
        matrix = self._matrix
        options: Json = {"max_tokens": max_tokens, "temperature": matrix.temperature, "seed": matrix.seed}
        if setting.policy != "peer":
            try:
                await self._service.call("/v1/speculation", _live_settings(scenario, setting))
            except CallFailed as error:
                return Trial(error=str(error))
            options["speculation"] = _request_settings(setting)
        requests = [prompt.as_request(chat=matrix.chat) | options for prompt in prompts]
        return await time_batch(self._peers.get(setting.name, self._service), requests, self._service.count_tokens)

    async def _note_status(self, series: Series, trial: Trial) -> None:
        with contextlib.suppress(CallFailed):  # the timing stands without it
            series.status = await self._service.call("/v1/speculation")
            replicas = series.status["replicas"]
            trial.peak_host_bytes = sum(replica.get("peak_host_bytes") or 0 for replica in replicas) or None
            trial.peak_gpu_bytes = sum(replica.get("peak_gpu_bytes") or 0 for replica in replicas) or None

    async def _lengthen(self, prompt: Prompt, scenario: Scenario, seed: int) -> Prompt:
        """Put filler before the prompt, to bring it to about the scenario's length."""
        if not scenario.context_tokens:
            return prompt
        own = await self._service.call("/tokenize", prompt.as_request(chat=self._matrix.chat))
        num_missing = scenario.context_tokens - len(own["tokens"])
        if num_missing <= 0:
            return prompt
        text = filler(num_missing * _FILLER_CHARS_PER_TOKEN, seed)
        for _ in range(2):  # the second cut corrects the first
            text = text[: len(text) * num_missing // max(await self._service.count_tokens(text), 1)]
        return prompt.after(text)


def _live_settings(scenario: Scenario, setting: Setting) -> Json:
    """The service's settings for a trial. Only the ladder needs another policy: the rest goes in each request."""
    return {
        "policy": "ladder" if setting.policy == "ladder" else "auto",
        "min_depth": 0,
        "max_depth": None,
        "drafters": None,
        "added_link_delay_ms": scenario.link_delay_ms,
    }


def _request_settings(setting: Setting) -> Json:
    chosen = {"depth": setting.depth, "drafters": setting.drafter and [setting.drafter], "ahead": setting.ahead}
    return {name: value for name, value in chosen.items() if value is not None}


def is_linked(status: Json) -> bool:
    """Whether every target has reached its draft, or none has a draft."""
    replicas = status["replicas"]
    states = {replica["link"]["state"] for replica in replicas if replica["role"] == "target"}
    has_draft = any(replica["role"] == "draft" for replica in replicas)
    return states == {"up"} or (states == {"none"} and not has_draft)


def _check_same_models(earlier: Json, now: Json) -> None:
    def targets(status: Json) -> set[tuple[str, str]]:
        return {(each["model"], each["revision"]) for each in status["replicas"] if each["role"] == "target"}

    if earlier and targets(earlier) != targets(now):
        raise ConfigError("The service has another model or revision than the stored results. Pass --fresh.")
