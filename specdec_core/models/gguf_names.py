"""Choose a GGUF model among the files of a folder or a repository, by their names alone."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from specdec_core.errors import ModelError

PART = re.compile(r"-\d{5}-of-(?P<count>\d{5})(?=\.gguf$)", re.IGNORECASE)
QUANT = re.compile(
    r"(?<![a-z0-9])(?:UD-)?(?:[IT]?Q\d|BF16|FP?16|FP?32|MXFP4)(?:_[a-z0-9]+)*(?![a-z0-9])", re.IGNORECASE
)
# Files that lie beside a model: vision projectors, draft heads and importance matrices. Most start with their kind.
SIDE_FILE = re.compile(r"(?<![a-z0-9])(mmproj|^imatrix|mtp|eagle3|dflash|dspark)[-_.]", re.I)


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def models_among(names: Iterable[str]) -> list[str]:
    """One file for each model. Side files are no models, and nor is the `._` twin that macOS gives a copied file."""
    files = _first_parts(names)
    models = [name for name in files if not _side_file_kind(name)]
    return models or [name for name in files if not SIDE_FILE.match(PurePosixPath(name).name)]


def side_file_for(model: str, kind: str, names: Iterable[str], *, same_name_only: bool) -> str | None:
    """The side file of a kind that suits a model best: by its name, then by how near its quantisation is."""

    def distance(name: str) -> tuple[bool, bool, int]:
        bits_apart = abs(_bits_of(name) - _bits_of(model))
        return _model_name(name) != _model_name(model), _quant_of(name) != _quant_of(model), bits_apart

    found = [name for name in _first_parts(names) if _side_file_kind(name) == kind and name != model]
    if same_name_only:
        found = [name for name in found if _model_name(name) == _model_name(model)]
    return min(found, key=distance, default=None)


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
    """The quantisation that a path names last, since a model's own name may hold one too."""
    return ["", *QUANT.findall(name)][-1].upper()


def _first_parts(names: Iterable[str]) -> list[str]:
    by_stem: dict[str, str] = {}
    for name in sorted(filter(is_gguf, names), key=lambda name: (len(name), name)):  # a whole file before its parts
        if not PurePosixPath(name).name.startswith("."):
            by_stem.setdefault(PART.sub("", name), name)
    return sorted(by_stem.values())


def _side_file_kind(name: str) -> str | None:
    match = SIDE_FILE.search(PurePosixPath(name).name)
    return match[1].lower() if match else None


def _model_name(name: str) -> str:
    """A file's name without its quantisation, its kind of side file and its punctuation."""
    return re.sub(r"[\W_]", "", QUANT.sub("", SIDE_FILE.sub("", stem_of(name) + ".")).lower())


def _bits_of(name: str) -> int:
    digits = re.search(r"\d+", _quant_of(name))
    return int(digits[0]) if digits else 0
