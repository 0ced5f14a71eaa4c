"""Which model answers a batch. Each output line records it, so that one file never mixes two models' answers."""

from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any, Self

from deployments.settings.config import ServiceConfig


@dataclass(frozen=True, kw_only=True)
class BatchTarget:
    model: str  # the model's own name
    served_names: tuple[str, ...] = ()
    revision: str | None = None  # None, here and below: the service did not say
    quantization: str | None = None

    @classmethod
    def from_config(cls, config: ServiceConfig) -> Self:
        """Describe the target without loading it, so that a wrong one is refused at once."""
        from specdec_core.models.checkpoint import fetch

        checkpoint = fetch(config.target.settings(), weights=False)
        return cls(
            model=checkpoint.short_name,
            served_names=config.served_model_name,
            revision=checkpoint.revision,
            quantization=config.target.quantization,
        )

    @classmethod
    def from_service(cls, models: list[dict[str, Any]], replicas: list[dict[str, Any]]) -> Self:
        """From the replies of /v1/models and /v1/speculation."""
        replica = next((each for each in replicas if each["role"] == "target"), {})
        return cls(
            model=models[0]["root"],
            served_names=tuple(each["id"] for each in models),
            revision=replica.get("revision") or None,
            quantization=replica.get("quantization") or None,
        )

    def record(self) -> dict[str, str]:
        """The `target` of an output line."""
        fields = {"model": _last_part(self.model), "revision": self.revision}
        if self.quantization is not None:  # a file's own format is already told by its revision
            fields["quantization"] = self.quantization if self.quantization in ("int8", "int4") else "as stored"
        return {name: value for name, value in fields.items() if value is not None}

    def difference_from(self, answer: dict[str, Any]) -> str | None:
        """How the target of this output line differs, if it does. A line with no `target` has only the reply's name."""
        match answer:
            case {"target": dict(recorded)}:
                for name, value in self.record().items():
                    if recorded.get(name, value) != value:
                        return f"its {name} was {recorded[name]!r}, and is now {value!r}"
            case {"response": {"body": {"model": str(name)}}}:
                if _last_part(name) not in map(_last_part, (self.model, *self.served_names)):
                    return f"its model was {name!r}, and is now {self.model!r}"
        return None


def _last_part(name: str) -> str:
    """The last part of a name: a folder is the same model wherever it has moved, and however its path is spelt."""
    return PurePosixPath(name).name
