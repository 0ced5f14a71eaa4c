"""The fields of other servers' APIs. Each is honoured, refused, or named in a warning, and none is silently lost."""

from typing import Any

from specdec_core.errors import InvalidRequest
from specdec_core.frontend.fields import drop_nulls
from specdec_core.frontend.request import Request, set_field
from specdec_core.frontend.strict_json import Json

# Names in vLLM, SGLang, llama.cpp, Ollama and transformers for options that we have.
ALIASES = {
    **dict.fromkeys(("n_predict", "num_predict", "max_new_tokens"), "max_tokens"),
    **dict.fromkeys(("guided_grammar", "ebnf"), "structured_outputs.grammar"),
    **{f"guided_{name}": f"structured_outputs.{name}" for name in ("json", "regex", "choice", "whitespace_pattern")},
    "min_new_tokens": "min_tokens",
    "repeat_penalty": "repetition_penalty",
    "return_tokens": "return_token_ids",
    "stop_sequences": "stop",
    "enable_thinking": "chat_template_kwargs.enable_thinking",
}

# Options that we lack, each with the values at which it does nothing. Any other value but null is refused.
NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("best_of", "num_beams", "length_penalty", "typical_p", "typ_p", "tfs_z", "n_cmpl"), (1,)),
    **dict.fromkeys(("no_repeat_ngram_size", "top_a", "mirostat", "dynatemp_range", "dry_multiplier"), (0,)),
    **dict.fromkeys(("xtc_probability", "n_probs", "n_indent", "epsilon_cutoff", "eta_cutoff"), (0,)),
    **dict.fromkeys(("functions", "bad_words", "documents", "images", "context", "lora", "suppress_tokens"), ([],)),
    **dict.fromkeys(("use_beam_search", "include_stop_str_in_output", "no_stop_trim", "raw"), (False,)),
    **dict.fromkeys(("repeat_last_n", "reasoning_budget", "thinking_budget", "thinking_token_budget"), (-1,)),
    **dict.fromkeys(("system", "template", "chat_template"), ("",)),
    **dict.fromkeys(("audio", "web_search_options", "moderation", "structural_tag", "stop_regex", "samplers"), ()),
    **dict.fromkeys(("allowed_token_ids", "logits_processors", "truncate_prompt_tokens", "prompt_logprobs"), ()),
    **dict.fromkeys(("prompt_embeds", "lora_path", "thread", "compaction"), ()),
    "function_call": ("none",),
    "modalities": (["text"],),
    "reasoning_format": ("auto", "deepseek"),
    "verbosity": ("medium",),
    "include_reasoning": (True,),
    "return_tokens_as_token_ids": (False,),
    "top_n_sigma": (0, -1),
}

# These have no bearing on the output: they concern billing, storage, caching, or how another server loads a model.
HARMLESS = frozenset(
    (
        *("store", "service_tier", "safety_identifier", "prompt_cache_retention", "prompt_cache_options"),
        *("request_id", "priority", "cache_prompt", "id_slot", "timings_per_token", "keep_alive", "client_metadata"),
        *("num_ctx", "num_batch", "num_gpu", "main_gpu", "num_thread", "use_mmap"),
    )
)

MAX_OTHER_FIELDS = 128  # each is compared with every known name

_KEYS_READ = {"thinking": ("type",), "reasoning": ("effort", "enabled")}  # of the options that are objects


def translate_other_fields(body: Json) -> list[str]:
    """Rewrite, in place, the options that other servers give in a shape of their own. Returns warnings."""
    if isinstance(body.get("options"), dict):  # Ollama's
        for name, value in drop_nulls(body.pop("options")).items():
            set_field(body, name, value, f"options.{name}")
    warnings = []
    for name in ("format", "think", "thinking", "reasoning", "do_sample"):
        value = body.pop(name, None)
        if value is not None and (setting := _as_setting(name, value)):
            set_field(body, *setting, name)
            if name in _KEYS_READ:
                unread = [key for key in drop_nulls(value) if key not in _KEYS_READ[name]]
                warnings += [f"{name}.{key[:100]}: not applied" for key in unread[:MAX_OTHER_FIELDS]]
    return warnings


def _as_setting(name: str, value: Any) -> tuple[str, Any] | None:
    """The path and the value of our field that means the same, or None if the value asks for nothing."""
    match name, value:
        case ("format", "") | ("do_sample", True):
            return None
        case "format", "json":
            return "structured_outputs.json_object", True
        case "format", dict():
            return "structured_outputs.json", value
        case "do_sample", False:
            return "top_k", 1
        case "reasoning", {"enabled": False}:  # whatever the effort
            return "chat_template_kwargs.enable_thinking", False
        case ("think", str(effort)) | ("reasoning", {"effort": str(effort)}):
            return "reasoning_effort", effort
        case ("think", bool(is_on)) | ("reasoning", {"enabled": bool(is_on)}):
            return "chat_template_kwargs.enable_thinking", is_on
        case "thinking", {"type": "enabled" | "adaptive" | "disabled" as kind}:
            return "chat_template_kwargs.enable_thinking", kind != "disabled"
    raise InvalidRequest("is not supported here with this value", name)


def check_other_fields(body: Json, kind: type[Request]) -> list[str]:
    """Refuse the fields that would change the output, and return a warning for each whose meaning is unknown."""
    others = [name for name in body if name not in kind.model_fields and name not in HARMLESS]
    if len(others) > MAX_OTHER_FIELDS:
        raise InvalidRequest(f"has more unknown fields than the limit of {MAX_OTHER_FIELDS}", "body")
    warnings = []
    for name in others:
        if name not in NEUTRAL_VALUES:
            kind.refuse_misspelling(name)
            warnings.append(f"{name[:100]}: ignored, since this service has no such option")
        elif body[name] not in NEUTRAL_VALUES[name]:
            raise InvalidRequest("is not supported here", name)
    return warnings
