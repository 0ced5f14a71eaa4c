"""Each family's chat template over a byte tokenizer that has the family's tokens, and replies played through them.

The templates are the real ones, from the TRL package and the hub. Only Mistral Nemo's is a short one of ours.
"""

import functools
import re
from importlib.metadata import distribution
from types import SimpleNamespace

from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer

from specdec_core.frontend.arguments import make_request
from specdec_core.frontend.choice import Choice
from specdec_core.frontend.deltas import merge
from specdec_core.frontend.job import prepare
from specdec_core.models.checkpoint import fetch
from specdec_core.models.tokenizer import ModelTokenizer
from specdec_core.request import SequenceUpdate
from specdec_core.settings import ModelSettings
from specdec_core.text.model import TextModel
from specdec_core.text.tools.formats import TAGS
from tests import tiny

IN_TRL = {
    "qwen2.5": "qwen2_5",
    "qwen3": "qwen3",
    "qwen3.5": "qwen3_5_think",
    "qwen3.8": "qwen3_8",
    "llama3.1": "llama3_1",
    "llama3.2": "llama3_2",
    "mistral": "mistral_medium_3_5",
    "mistral-7b": "mistral_v3",
    "gemma3": "gemma3",
    "gemma4": "gemma4_v5",
    "qwen3-coder": "qwen3_coder",
    "qwen3-next": "qwen3_instruct_2507",
    "lfm2": "lfm2",
    "lfm2.5": "lfm2_2_5",
    "phi4-mini": "phi4_mini",
    "gpt-oss": "gptoss",
    "r1": "deepseek_r1_distill",
    "smollm2": "smollm2",
    "smolvlm": "smolvlm",
}
ON_THE_HUB = {"smollm3": "HuggingFaceTB/SmolLM3-3B", "granite": "ibm-granite/granite-3.1-1b-a400m-instruct"}

# As strict as Mistral Nemo's: turn about, ids of nine characters, no text beside calls, and the system's words only in
# a user's turn that ends the prompt.
NEMO = """
{%- set system = messages[0].content if messages[0].role == "system" else "" %}
{%- set ns = namespace(due="user") %}
{%- if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}
{%- for m in (messages[1:] if system else messages) %}
  {%- if m.role == "tool" %}
    {%- if m.tool_call_id | length != 9 %}{{ raise_exception("bad id") }}{% endif -%}
    [TOOL_RESULTS]{{ m.content }}[/TOOL_RESULTS]
  {%- elif m.tool_calls -%}
    [TOOL_CALLS][{% for c in m.tool_calls %}{% if c.id | length != 9 %}{{ raise_exception("bad id") }}{% endif %}
    {{- c.function | tojson }}{{ "" if loop.last else ", " }}{% endfor %}]{{ eos_token }}
  {%- elif m.role != ns.due %}{{ raise_exception("roles must alternate") }}
  {%- elif m.role == "user" %}{% set ns.due = "assistant" %}[INST]{{ system if loop.last }}{{ m.content }}[/INST]
  {%- else %}{% set ns.due = "user" %}{{ m.content }}{{ eos_token }}
  {%- endif %}
{%- endfor %}"""
FAMILIES = [*IN_TRL, *ON_THE_HUB, "nemo"]

_TURN_MARK = re.compile(r"<\|\w+\|>|<(?:start|end)_of_turn>|<\|turn>|<turn\|>|\[/?[A-Z_]{4,}\]")
_UNMARKED = re.compile("<\uff5c\\w+\uff5c>")  # DeepSeek's, which are added tokens and not special ones


# Tags that are in a family's vocabulary, though its template does not spell them.
_UNSPELT = {
    "lfm2": ["<|tool_call_start|>", "<|tool_call_end|>"],
    "phi4-mini": ["<|tool_call|>", "<|/tool_call|>", "<|system|>", "<|user|>"],
    "gpt-oss": ["<|constrain|>"],
}


def checkpoint_of(family):
    return fetch(ModelSettings(model=ON_THE_HUB[family]), weights=False)


def source(family):
    """`family` may also be the name of any of TRL's templates."""
    name = IN_TRL.get(family, family.removesuffix(".jinja"))
    if (path := distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja")).exists():
        return path.read_text(encoding="utf-8")
    if family in ON_THE_HUB:
        files = checkpoint_of(family).files
        stated = files.read_json("tokenizer_config.json").get("chat_template")
        return stated or (files.path / "chat_template.jinja").read_text(encoding="utf-8")
    return NEMO if family == "nemo" else tiny.CHAT_TEMPLATE


@functools.cache
def model(family):
    template = source(family)
    backend = Tokenizer.from_str(_byte_tokenizer())
    backend.add_special_tokens(_TURN_MARK.findall(template) + _UNSPELT.get(family, []))
    backend.add_tokens(re.findall(r"<\|\w+>|<\w+\|>", template))  # Gemma 4's, as its GGUF files type them
    backend.add_tokens([*_UNMARKED.findall(template), *(tag for tag in sorted(TAGS) if tag in template)])
    tokenizer = ModelTokenizer(backend, template, {"bos_token": "<|endoftext|>", "eos_token": "<|im_end|>"})
    limits = {"context_length": 20_000, "vocab_size": backend.get_vocab_size(), "eos_token_ids": frozenset({tiny.EOS})}
    return TextModel(SimpleNamespace(tokenizer=tokenizer, **limits))


@functools.cache
def _byte_tokenizer():
    return tiny.byte_tokenizer().backend_tokenizer.to_str()


@functools.cache
def vocabulary(text_model):
    return LLTokenizer(text_model.codec.tokenizer.to_str(), eos_token=sorted(text_model.eos_token_ids))


class Chat:
    """One request to a family's model, whose replies the test writes."""

    def __init__(self, family, messages=({"role": "user", "content": "Hi"},), **options):
        self.model = model(family) if isinstance(family, str) else family
        self.job = prepare(make_request(messages, options), self.model)
        self.sequence = self.job.sequences[0]
        self.ids = [*self.sequence.prompt_ids, *self.sequence.output_ids]
        self.prompt = self.model.codec.decode(self.ids)

    def encode(self, text):
        return self.model.codec.encode(text, add_special_tokens=False)

    def deltas(self, text, per_round=1):
        ids = [*(self.encode(text) if isinstance(text, str) else text), min(self.model.eos_token_ids)]
        choice = Choice(self.job, 0, self.model.codec)
        for start in range(0, len(ids), per_round):
            reason = "stop" if start + per_round >= len(ids) else None
            tokens = tuple(ids[start : start + per_round])
            yield (delta := choice.advance(SequenceUpdate(sequence_id="", token_ids=tokens, finish_reason=reason)))
            if delta.finish_reason:
                return

    def reply(self, text, per_round=1):
        return merge(self.deltas(text, per_round))[0]

    def matcher(self):
        matcher = LLMatcher(vocabulary(self.model), self.sequence.sampling.grammar, log_level=0)
        assert matcher.consume_tokens(list(self.sequence.output_ids)), matcher.get_error()
        return matcher

    def allows(self, text):
        matcher, ids = self.matcher(), self.encode(text)
        return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()


def tool(name="tide", strict=None, **parameters):
    function = {"name": name, "description": f"About {name}.", "parameters": {"type": "object"} | parameters}
    return {"type": "function", "function": function | {"strict": strict}}


def calling(*arguments, name="tide", **fields):
    calls = [{"id": f"call_{i}", "function": {"name": name, "arguments": each}} for i, each in enumerate(arguments)]
    return {"role": "assistant", "content": None, "tool_calls": calls} | fields


def says(role, content, **fields):
    return {"role": role, "content": content} | fields
