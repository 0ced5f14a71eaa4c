import hashlib
import json

import pytest

from specdec_core.errors import ModelError
from specdec_core.models.checkpoint import fetch, pin_revision
from specdec_core.settings import ModelSettings
from tests import gguf_files


@pytest.fixture
def pull(tiny_target, tmp_path, monkeypatch):
    """Puts the tiny target in an empty store, laid out as Ollama does."""
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    weights = gguf_files.convert(tiny_target).write(tmp_path / "model.gguf")[0].read_bytes()
    (tmp_path / "blobs").mkdir()

    def pull(path, **blobs):
        layers = []
        for kind, content in ({"model": weights} | blobs).items():
            digest = hashlib.sha256(content).hexdigest()
            (tmp_path / "blobs" / f"sha256-{digest}").write_bytes(content)
            layers.append({"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"})
        (manifest := tmp_path / "manifests" / path).parent.mkdir(parents=True, exist_ok=True)
        manifest.write_text(json.dumps({"schemaVersion": 2, "layers": layers}))
        return manifest

    return pull


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("tiny", "registry.ollama.ai/library/tiny/latest"),
        ("tiny:1b", "registry.ollama.ai/library/tiny/1b"),
        ("lab/tiny", "registry.ollama.ai/lab/tiny/latest"),
        ("hf.co/lab/tiny-GGUF:Q4_K_M", "hf.co/lab/tiny-GGUF/Q4_K_M"),
    ],
)
def test_a_name_finds_its_blob_and_its_parameters(pull, name, path):
    pull(path, params=b'{"top_k": 64, "repeat_penalty": 1.1, "stop": ["<end>"]}', template=b"{{ .Prompt }}")
    checkpoint = fetch(pin_revision(ModelSettings(model=f"ollama:{name}")))
    assert checkpoint.is_gguf and checkpoint.short_name == f"ollama:{name}"
    assert checkpoint.sampling_defaults == {"top_k": 64, "repetition_penalty": 1.1}


def test_what_cannot_be_served_is_explained(pull):
    pull("registry.ollama.ai/library/tuned/latest", adapter=b"GGUF")
    pull("registry.ollama.ai/lab/damaged/1b").write_text('{"layers": [{"mediaType": "model", "digest": "../x"}]}')
    for name, message in {
        "typo": "no model 'typo' on this disk. It has: lab/damaged:1b, tuned:latest",
        "tuned": "a LoRA adapter",
        "lab/damaged:1b": "is damaged",
    }.items():
        with pytest.raises(ModelError, match=message):
            fetch(ModelSettings(model=f"ollama:{name}"))
