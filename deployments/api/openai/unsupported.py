"""Fields that specdec does not implement. One that would change the output is refused, never ignored."""

import difflib
from collections.abc import Collection, Mapping
from typing import Any

from specdec_core.errors import InvalidRequest

# The options of OpenAI, vLLM, SGLang, llama.cpp and transformers, each with the values at which it does nothing.
# Null does nothing anywhere.
NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "suffix": ("",),
    "functions": ([],),
    "function_call": ("none",),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    "use_beam_search": (False,),
    "num_beams": (1,),
    "length_penalty": (1,),
    "no_repeat_ngram_size": (0,),
    "bad_words": ([],),
    "documents": ([],),
    "include_stop_str_in_output": (False,),
    "no_stop_trim": (False,),
    "include_reasoning": (True,),
    "return_tokens_as_token_ids": (False,),
    "typical_p": (1,),
    "tfs_z": (1,),
    "top_a": (0,),
    "repeat_penalty": (1,),
    "mirostat": (0,),
    "dynatemp_range": (0,),
    "dry_multiplier": (0,),
    "xtc_probability": (0,),
    "top_n_sigma": (0, -1),
    "grammar": ("",),
    # A field of one route is unsupported on the other.
    "echo": (False,),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "reasoning_effort": ("none",),
    "top_logprobs": (0,),
    "chat_template_kwargs": ({},),
} | dict.fromkeys(
    [
        *("prompt", "messages", "audio", "web_search_options", "max_new_tokens", "n_predict", "stop_sequences"),
        *("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structural_tag"),
        *("json_schema", "regex", "ebnf", "stop_regex", "allowed_token_ids", "logits_processors", "samplers"),
        *("truncate_prompt_tokens", "prompt_logprobs", "prompt_embeds", "chat_template", "lora_path"),
        *("thinking_token_budget", "enable_thinking", "min_new_tokens"),
    ],
    (),
)

MAX_OTHER_FIELDS = 128  # each is compared with every known name
MIN_LIKENESS = 0.85  # takes "temprature" for a slip, and no field of another server


def check_other_fields(body: Mapping[str, Any], known: Collection[str]) -> None:
    """What is left, such as `user` or `metadata`, has no bearing on the output."""
    others = [name for name, value in body.items() if name not in known and value is not None]
    if len(others) > MAX_OTHER_FIELDS:
        raise InvalidRequest(f"has more unknown fields than the limit of {MAX_OTHER_FIELDS}", "body")
    for name in others:
        if name in NEUTRAL_VALUES:
            if body[name] not in NEUTRAL_VALUES[name]:
                raise InvalidRequest("is not supported here", name)
        elif meant := difflib.get_close_matches(name[:100], known, n=1, cutoff=MIN_LIKENESS):
            raise InvalidRequest(f"is not a field; did you mean {meant[0]!r}?", name)
