"""The prompt that makes a code model fill in the middle, between a prefix and a suffix."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

# The tokens that go before the prefix, the suffix and the middle.
_MARKS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, Granite 4, CodeGemma
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite 3
    ("<\uff5cfim\u2581begin\uff5c>", "<\uff5cfim\u2581hole\uff5c>", "<\uff5cfim\u2581end\uff5c>"),  # DeepSeek Coder
)
_MISTRAL_MARKS = ("[PREFIX]", "[SUFFIX]")  # Codestral reads the suffix first, and goes on from the prefix
_FILE_SEPARATORS = ("<|file_sep|>", "<file_sep>", "<|file_separator|>", "<|filename|>", "<filename>")
_OTHER_ENDS = ("<|fim_pad|>", "<fim_pad>", "<|repo_name|>", "<repo_name>", "<reponame>", "<|endoftext|>")


@dataclass(frozen=True, slots=True)
class InfillFormat:
    marks: tuple[str, ...]
    file_separator: str  # empty if the model has none
    stop_ids: frozenset[int]  # the tokens that start something else, and so end the middle

    def prompt(self, prefix: str, suffix: str, files: Sequence[tuple[str, str]]) -> str:
        """`files` are the names and texts of other files, which come first."""
        context = "".join(f"{self.file_separator}{name}\n{text}\n" for name, text in files)
        if self.file_separator and files:
            context += f"{self.file_separator}\n"  # the file with the gap has no name
        if self.marks == _MISTRAL_MARKS:
            return f"[SUFFIX]{suffix}[PREFIX]{context}{prefix}"
        return f"{context}{self.marks[0]}{prefix}{self.marks[1]}{suffix}{self.marks[2]}"


def find_infill_format(added_ids: Mapping[str, int]) -> InfillFormat | None:
    """None if the vocabulary has no tokens for it."""
    for marks in (*_MARKS, _MISTRAL_MARKS):
        if all(mark in added_ids for mark in marks):
            separator = next((each for each in _FILE_SEPARATORS if each in added_ids), "")
            ends = (*marks, *_FILE_SEPARATORS, *_OTHER_ENDS)
            return InfillFormat(marks, separator, frozenset(added_ids[each] for each in ends if each in added_ids))
    return None
