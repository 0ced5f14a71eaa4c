"""llama.cpp's `/infill`, which editors call for the text between a prefix and a suffix."""

from deployments.api.common.request import HttpRequest
from deployments.api.common.streaming import ReplyWriter, data_event
from specdec_core.errors import InvalidRequest
from specdec_core.frontend.deltas import Delta, merge
from specdec_core.frontend.strict_json import Json

NOT_APPLIED = ("n_indent", "samplers")  # editors send these with every request, and work without them


class InfillRequest(HttpRequest):
    """Also takes the options of a completion."""

    input_prefix: str = ""
    input_suffix: str = ""

    @classmethod
    def normalise(cls, data: Json) -> Json:
        if "input_prefix" not in data and "input_suffix" not in data:
            raise InvalidRequest("is required", "input_prefix")
        for name in ("input_prefix", "input_suffix", "prompt"):
            if not isinstance(data.setdefault(name, ""), str):
                raise InvalidRequest("should be text", name)
        data["prompt"] = data["input_prefix"] + data["prompt"]  # `prompt` is the start of the line being typed
        data.pop("response_fields", None)
        skipped = [name for name in NOT_APPLIED if data.pop(name, None)]
        data = super().normalise(data)
        data.setdefault("suffix", data["input_suffix"])
        if data.get("n", 1) != 1:
            raise InvalidRequest("should be 1, since this route's reply holds one answer", "n")
        if data.get("max_tokens") == 0:
            data["prewarm"] = True
        data["warnings"] += [f"{name}: not applied" for name in skipped]
        return data


class InfillWriter(ReplyWriter):
    def __init__(self, model_name: str) -> None:
        self._model_name = model_name

    def body(self, deltas: list[Delta]) -> Json:
        [delta] = merge(deltas)
        reply = {"content": delta.text, "tokens": [token.id for token in delta.tokens], "stop": bool(delta.metrics)}
        if delta.progress:
            reply["prompt_progress"] = delta.progress._asdict()
        if not (metrics := delta.metrics):
            return reply
        usage, stop_type = delta.usage, "limit" if delta.finish_reason == "length" else "eos"
        return reply | {
            "model": self._model_name,
            "stop_type": "word" if delta.stop_string else stop_type,
            "stopping_word": delta.stop_string or "",
            "truncated": False,
            "tokens_evaluated": usage.prompt_tokens,
            "tokens_cached": usage.cached_tokens,
            "tokens_predicted": usage.completion_tokens,
            "timings": {
                "prompt_n": usage.prompt_tokens - usage.cached_tokens,
                "prompt_ms": metrics["prefill_ms"],
                "prompt_per_second": metrics["prefill_tokens_per_second"] or 0.0,
                "predicted_n": usage.completion_tokens,
                "predicted_ms": metrics["decode_ms"],
                "predicted_per_second": metrics["decode_tokens_per_second"] or 0.0,
            },
            "metrics": metrics,
            "warnings": list(delta.warnings),
        }

    def events(self, delta: Delta) -> str:
        return data_event(self.body([delta]))
