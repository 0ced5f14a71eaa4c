"""Choose a GGUF model among the files of a folder or a repository, by their names alone."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from specdec_core.errors import ModelError

PART = re.compile(r"-\d{5}-of-(?P<count>\d{5})(?=\.gguf$)", re.IGNORECASE)
QUANT = re.compile(
    r"(?<![a-z0-9])(?:UD-)?(?:[IT]?Q\d|BF16|FP?16|FP?32|MXFP4)(?:_[a-z0-9]+)*(?![a-z0-9])", re.IGNORECASE
)


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def models_among(names: Iterable[str]) -> list[str]:
    """One file for each model. A vision projector is none, and nor is the `._` twin that macOS gives a copied file."""
    by_stem: dict[str, str] = {}
    for name in sorted(filter(is_gguf, names), key=lambda name: (len(name), name)):  # a whole file before its parts
        base = PurePosixPath(name).name.lower()
        if "mmproj" not in base and not base.startswith((".", "imatrix")):
            by_stem.setdefault(PART.sub("", name), name)
    return sorted(by_stem.values())


def parts_of(name: str) -> list[str]:
    """The files that a model is split into, in order, given any of them."""
    if not (part := PART.search(name)):
        return [name]
    numbers = range(1, max(int(part["count"]), 1) + 1)
    return [PART.sub(f"-{number:05}-of-{part['count']}", name) for number in numbers]


def stem_of(name: str) -> str:
    return PurePosixPath(PART.sub("", name)).stem


def choose(source: str, models: list[str], wanted: str | None) -> str:
    """The one of `models` that `wanted` names: by its quantisation, such as Q4_K_M, or else by its file name."""
    if not models:
        raise ModelError(f"{source} has no GGUF model, so `:{wanted}` names nothing.")
    labels = dict(zip(models, _labels(models), strict=True))
    if wanted is not None:
        key = wanted.lower()
        exact = [model for model in models if key in (labels[model].lower(), model.lower(), stem_of(model).lower())]
        # Unsloth writes UD-Q4_K_XL, which people call Q4_K_XL.
        matches = exact or [model for model in models if _quant_of(model).lower() in (key, f"ud-{key}")]
        if len(matches) == 1:
            return matches[0]
        if matches:
            choices = ", ".join(labels[model] for model in matches)
            raise ModelError(f"{source} has several {wanted} files. After the colon, name one of: {choices}.")
    problem = "holds GGUF files" if wanted is None else f"has no {wanted!r}"
    raise ModelError(f"{source} {problem}. Name one as {source}:QUANT, from: {', '.join(sorted(labels.values()))}.")


def _labels(models: list[str]) -> list[str]:
    """What a user writes for each: its quantisation where that is unique, and else its file name."""
    quants = [_quant_of(model) for model in models]
    return [quant if quant and quants.count(quant) == 1 else model for model, quant in zip(models, quants, strict=True)]


def _quant_of(name: str) -> str:
    """The last in the path, since a model's own name may hold one too."""
    return ["", *QUANT.findall(name)][-1].upper()
