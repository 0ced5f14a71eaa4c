"""Reads YAML into plain data, and remembers the line of every key."""

import re
from pathlib import Path
from typing import Any

import yaml

from specdec_core.errors import ConfigError
from specdec_core.files import read_text
from specdec_core.validation import KeyPath, dotted

MAX_NODES = 10_000  # aliases can make a small file expand without bound

# Text pasted from a web page has these. YAML takes one for a letter, and then reports something else.
_FALSE_SPACE = re.compile(r"^ *(- *|[\w-]+: *)?[\u00a0\u202f\u3000]", re.MULTILINE)


class YamlFile:
    """A parsed file. Scalars stay text, so that the schema decides their type: YAML reads the revision 0123 as 83."""

    def __init__(self, path: str | Path) -> None:
        self.path = path
        self._lines: dict[KeyPath, int] = {}
        self._num_nodes = 0
        text = read_text(path)
        if space := _FALSE_SPACE.search(text):
            raise self._error(text.count("\n", 0, space.start()) + 1, "a non-breaking space; use an ordinary one")
        try:
            root = yaml.compose(text, yaml.SafeLoader)
            self.data = None if root is None else self._convert(root, ())
        except yaml.MarkedYAMLError as error:
            raise self._error(error.problem_mark.line + 1 if error.problem_mark else 1, _explain(error)) from None
        except yaml.reader.ReaderError as error:
            raise self._error(text.count("\n", 0, error.position) + 1, "a control character is not allowed") from None
        except RecursionError:
            raise self._error(1, "nested too deeply") from None

    def place(self, key_path: KeyPath) -> str:
        """FILE:LINE of a key, or of the nearest section above it that the file has."""
        while key_path and key_path not in self._lines:
            key_path = key_path[:-1]
        return f"{self.path}:{self._lines[key_path]}" if key_path else str(self.path)

    def _convert(self, node: yaml.Node, key_path: KeyPath) -> Any:
        self._num_nodes += 1
        if self._num_nodes > MAX_NODES:
            raise self._error(node.start_mark.line + 1, f"more than {MAX_NODES} values")
        if isinstance(node, yaml.MappingNode):
            return self._convert_mapping(node, key_path)
        if isinstance(node, yaml.SequenceNode):
            self._lines.update({(*key_path, i): item.start_mark.line + 1 for i, item in enumerate(node.value)})
            return [self._convert(item, (*key_path, i)) for i, item in enumerate(node.value)]
        return None if node.tag == "tag:yaml.org,2002:null" else node.value

    def _convert_mapping(self, node: yaml.MappingNode, key_path: KeyPath) -> dict[str, Any]:
        first_lines: dict[str, int] = {}
        for key, _ in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode):
                raise self._error(line, "a key must be a name")
            if key.value in first_lines:
                raise self._error(
                    line, f"{dotted((*key_path, key.value))}: already set on line {first_lines[key.value]}"
                )
            first_lines[key.value] = line
        flat = yaml.MappingNode(node.tag, list(node.value))
        yaml.constructor.SafeConstructor().flatten_mapping(flat)  # expands `<<: *anchor`
        self._lines.update({(*key_path, key.value): key.start_mark.line + 1 for key, _ in flat.value})
        return {key.value: self._convert(value, (*key_path, key.value)) for key, value in flat.value}

    def _error(self, line: int, message: str) -> ConfigError:
        return ConfigError(f"{self.path}:{line}: {message}")


def _explain(error: yaml.MarkedYAMLError) -> str:
    if "'\\t'" in (error.problem or ""):
        return "YAML does not allow a tab here; use spaces"
    return "not valid YAML: " + ", ".join(part for part in (error.context, error.problem) if part)
