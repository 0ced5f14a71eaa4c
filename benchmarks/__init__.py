"""The measurements of docs/performance.md that `specdec profile` does not take. Run each with `python -m`."""

from pydoc_data.topics import topics

TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"


def long_text() -> str:
    """Over 7,000 tokens of English that every Python ships with: parts of its language reference."""
    return "\n".join(topics[name] for name in ("objects", "execmodel", "debugger"))
