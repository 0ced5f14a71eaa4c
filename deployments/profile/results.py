"""What a run measured, as stored in results.json. Every figure in the report is worked out from this alone."""

import importlib.metadata
import json
import os
import platform
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import psutil
from pydantic import BaseModel, Field

from deployments.profile.matrix import ProfileMatrix, Scenario, Setting
from specdec_core.errors import ConfigError
from specdec_core.files import write_atomically

VERSION = 1
_LIBRARIES = ("specdec", "torch", "transformers", "ray", "grpcio")


class SpeculationCounts(BaseModel):
    """The service's own account of one request, from `metrics.speculative_decoding`."""

    num_spec_steps: int = 0
    num_draft_tokens: int = 0
    num_accepted_draft_tokens: int = 0
    num_rounds: int = 0
    max_depth: int = 0
    acceptance_histogram: list[int] = []
    depth_over_time: list[dict[str, float]] = []  # "mean" and "max" in each slice
    draft_ms: float = 0.0
    link_ms: float = 0.0
    verify_ms: float = 0.0
    probe_ms: float = 0.0


class Answer(BaseModel):
    """One streamed request. Times run from the moment it was sent."""

    first_chunk_s: float
    last_chunk_s: float
    total_s: float
    num_tokens: int
    num_first_chunk_tokens: int
    num_prompt_tokens: int | None = None
    num_cached_tokens: int = 0
    text: str
    token_ids: list[int] | None = None
    speculation: SpeculationCounts | None = None

    def equals(self, other: "Answer") -> bool:
        if self.token_ids is not None and other.token_ids is not None:
            return self.token_ids == other.token_ids
        return self.text == other.text


class Trial(BaseModel):
    """One setting's run on one batch of prompts: an answer for each stream, or the reason why there is none."""

    answers: list[Answer] = []
    wall_s: float = 0.0
    peak_host_bytes: int | None = None  # of the targets and drafts together, since they started
    peak_gpu_bytes: int | None = None
    error: str | None = None


class TrialGroup(BaseModel):
    """One turn: a trial of every setting on the same prompts, back to back. Ratios pair the trials of a group."""

    prompt_indices: list[int]
    categories: list[str]
    trials: dict[str, Trial] = {}  # by setting, in the order they ran


class Series(BaseModel):
    """All that was measured in one scenario."""

    scenario: Scenario
    settings: list[Setting] = []
    turns: list[TrialGroup] = []
    status: dict[str, Any] = {}  # `GET /v1/speculation` after the latest trial: models, revisions, devices, costs
    error: str | None = None  # why it could not start


def describe_machine() -> dict[str, object]:
    """The machine that sends the requests. Each replica names its own device in a series' status."""
    return {
        "platform": platform.platform(),
        "num_cpus": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        "memory_bytes": psutil.virtual_memory().total,
        "python": platform.python_version(),
        "libraries": {name: importlib.metadata.version(name) for name in _LIBRARIES},
    }


class Results(BaseModel):
    version: int = VERSION
    started_at: str = Field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))
    machine: dict[str, Any] = Field(default_factory=describe_machine)
    matrix: ProfileMatrix
    series: list[Series]

    def save(self, path: Path, summary: list[dict[str, Any]] | None = None) -> None:
        document = self.model_dump(mode="json") | ({} if summary is None else {"summary": summary})
        write_atomically(path, json.dumps(document, indent=1) + "\n")


def open_results(path: Path, matrix: ProfileMatrix, *, fresh: bool = False) -> Results:
    """The stored results of this matrix, to go on with, or else empty ones."""
    empty = Results(matrix=matrix, series=[Series(scenario=scenario) for scenario in matrix.scenarios])
    if fresh or not path.exists():
        return empty
    advice = "Choose another --out, or pass --fresh to replace it."
    try:
        document = json.loads(path.read_bytes())
        results = Results.model_validate(document) if document["version"] == VERSION else None
    except (OSError, ValueError, KeyError, TypeError, ConfigError):
        raise ConfigError(f"{path} cannot be read as the results of a profile. {advice}") from None
    if results is None:
        raise ConfigError(f"{path} has format version {document['version']}, not {VERSION}. {advice}")
    if not any(trial.answers for series in results.series for turn in series.turns for trial in turn.trials.values()):
        return empty  # a run that measured nothing, perhaps for a misspelt model, must not block the corrected one
    if changed := results.matrix.differences(matrix):
        raise ConfigError(f"{path} holds another run, which differs in: {', '.join(changed)}. {advice}")
    return results
