"""Fields that specdec does not implement. One that would change the output is refused, never ignored."""

from collections.abc import Mapping
from typing import Any

from specdec_core.errors import InvalidRequest
from specdec_core.frontend.request import Request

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
} | dict.fromkeys(
    [
        *("audio", "web_search_options", "max_new_tokens", "n_predict", "stop_sequences"),
        *("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structural_tag"),
        *("ebnf", "stop_regex", "allowed_token_ids", "logits_processors", "samplers"),
        *("truncate_prompt_tokens", "prompt_logprobs", "prompt_embeds", "chat_template", "lora_path"),
        *("thinking_token_budget", "enable_thinking", "min_new_tokens"),
    ],
    (),
)

MAX_OTHER_FIELDS = 128  # each is compared with every known name


def check_other_fields(body: Mapping[str, Any], kind: type[Request]) -> None:
    """Check the fields of a body that its kind of request lacks."""
    others = [name for name in body if name not in kind.model_fields]
    if len(others) > MAX_OTHER_FIELDS:
        raise InvalidRequest(f"has more unknown fields than the limit of {MAX_OTHER_FIELDS}", "body")
    for name in others:
        if name not in NEUTRAL_VALUES:
            kind.refuse_misspelling(name)
        elif body[name] not in NEUTRAL_VALUES[name]:
            raise InvalidRequest("is not supported here", name)
