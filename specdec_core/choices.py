"""The words that a setting may be. They are apart from `settings` so that `--help` need not import pydantic."""

from typing import Literal

DrafterName = Literal["model", "ngram", "mtp", "head"]
Ahead = Literal["auto", "on", "off"]
Quantization = Literal["auto", "none", "int8", "int4"]
KvDtype = Literal["auto", "float32", "bfloat16", "float16", "int8", "int4"]
Runtime = Literal["ray", "embedded"]
