"""gpt-oss's harmony format. A reply is several messages, and the header of each says what it is:

<|start|>assistant<|channel|>analysis<|message|>reasoning<|end|>
<|start|>assistant<|channel|>commentary to=functions.tide <|constrain|>json<|message|>{"port": "Oslo"}<|call|>
<|start|>assistant<|channel|>final<|message|>the answer<|return|>
"""

import re
from collections.abc import Container

from specdec_core.text.tools.formats import CallFormat, ReasoningFormat

START = "<|start|>assistant"  # the prompt ends with it
MESSAGE = "<|message|>"
END = "<|end|>"
TAGS = frozenset({"<|start|>", "<|channel|>", "<|constrain|>", MESSAGE, END})
EFFORTS = ("low", "medium", "high")  # its template takes any word, but the model knows these

REASONING = ReasoningFormat(f"<|channel|>analysis{MESSAGE}", END + START, answer_opening=f"<|channel|>final{MESSAGE}")
CALLS = CallFormat(
    opening="<|channel|>commentary to=functions.", call=f"$name <|constrain|>json{MESSAGE}$arguments", is_single=True
)

_RECIPIENT = re.compile(r"to=(?:functions\.)?([^\s<]+)")


def is_in(template_or_tokens: Container[str]) -> bool:
    """Other models have an `<|end|>` too, which ends their turn, so the tags count only together."""
    return all(tag in template_or_tokens for tag in ("<|start|>", "<|channel|>", MESSAGE))


def recipient(header: str) -> str | None:
    """The tool that a message calls. It may be named before the channel or after it."""
    found = _RECIPIENT.search(header)
    return found[1] if found else None


def is_reasoning(header: str) -> bool:
    return "<|channel|>analysis" in header
