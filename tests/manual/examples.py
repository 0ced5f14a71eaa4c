"""The code blocks of the manual."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

BLOCK = re.compile(r"^```(python|sh|bash|yaml)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


@dataclass(frozen=True)
class Example:
    page: str
    language: str
    text: str


def read_examples(checkout: Path) -> list[Example]:
    pages = [checkout / "README.md", *sorted((checkout / "docs").glob("*.md"))]
    return [Example(page.name, *block) for page in pages for block in BLOCK.findall(page.read_text())]


def commands(example: Example) -> list[list[str]]:
    """The words of each command of a shell block, without its variables, pipes and redirections."""
    found, pending = [], ""
    for line in example.text.replace("\\\n", " ").splitlines(keepends=True):
        pending += line
        try:
            words = shlex.split(pending, comments=True)
        except ValueError:  # a quote goes on in the next line
            continue
        pending = ""
        found.append([])
        for word in words:
            if word in ("|", "&&", "&", ";"):
                found.append([])
            elif word in ("<", ">"):
                break
            elif found[-1] or not re.match(r"\w+=", word):
                found[-1].append(word)
    return [words for words in found if words]
