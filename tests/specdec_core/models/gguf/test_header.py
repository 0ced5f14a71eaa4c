"""A GGUF file is described, or refused with its cause, from its header alone."""

import random
import struct
import subprocess
import sys
import tracemalloc

import gguf
import numpy as np
import psutil
import pytest

from specdec_core.errors import ModelError
from specdec_core.models.gguf.layout import INTEGER_TYPES
from specdec_core.models.gguf.model import read_gguf
from specdec_core.weights.gguf.blocks import BLOCK_TYPES
from specdec_core.weights.gguf.reader import GgufWeights
from tests import gguf_files, tiny

HUGE = struct.pack("<Q", 1 << 62)


@pytest.fixture
def llama():
    return gguf_files.convert(gguf_files.original("llama"))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def patched(data, offset, new):
    return data[:offset] + new + data[offset + len(new) :]


def after(data, text):
    return data.index(text.encode()) + len(text)


def test_a_file_is_described_once_and_is_not_left_mapped(llama, path):
    model = read_gguf(llama.write(path))
    original = tiny.reference_model(gguf_files.original("llama"))
    assert model.num_parameters == original.num_parameters() + len(llama.tensors["rope_freqs.weight"])
    assert model.config["max_position_embeddings"] == 1024
    assert model.spec.norm_eps == original.config.rms_norm_eps
    assert read_gguf([path]) is model
    assert str(path) not in {mapping.path for mapping in psutil.Process().memory_maps()}

    del llama.tensors["output.weight"]
    assert read_gguf(llama.write(path)).spec.is_tied


def test_describing_a_file_imports_neither_torch_nor_transformers(llama, path):
    code = (
        "import sys, pathlib; from specdec_core.models.gguf.model import read_gguf;"
        "read_gguf([pathlib.Path(sys.argv[1])]).tokenizer; print({'torch', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, *llama.write(path)], text=True) == "set()\n"


def test_mtp_layers_count_only_with_their_weights(path):
    contents = gguf_files.convert(gguf_files.original("qwen3_5"))
    assert len(read_gguf(contents.write(path)).spec.mtp_layers) == 1
    contents.tensors = {name: tensor for name, tensor in contents.tensors.items() if not name.startswith("blk.3.")}
    spec = read_gguf(contents.write(path)).spec
    assert (len(spec.layers), spec.mtp_layers) == (3, ())


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "it is empty"),
        (lambda data: b"version https://git-lfs", "not a GGUF file: it starts with b'version '"),
        (lambda data: patched(data, 4, struct.pack("<I", 1)), "GGUF version 1"),
        (lambda data: patched(data, 4, struct.pack(">I", 3)), "big-endian"),
        (lambda data: data[:6], "truncated.*ends within its header"),
        (lambda data: data[: after(data, "<|im_end|>")], "truncated.*ends within its header"),
        (lambda data: data[:-100], "truncated.*its tensors need"),
        (lambda data: patched(data, 8, HUGE), "claims [0-9,]+ tensors"),
        (lambda data: patched(data, 16, HUGE), "claims [0-9,]+ keys"),
        (lambda data: patched(data, 24, HUGE), "claims [0-9,]+ bytes"),
        (lambda data: patched(data, after(data, "ggml.tokens") + 8, HUGE), "claims [0-9,]+ items"),
        (lambda data: patched(data, after(data, "ggml.tokens") + 16, HUGE), "claims [0-9,]+ bytes"),
        (lambda data: patched(data, after(data, "ggml.tokens") + 24, b"\xff"), "tokens is not UTF-8"),
        (lambda data: patched(data, after(data, "ggml.tokens") + 4, b"\x09"), "array of arrays"),
        (lambda data: patched(data, after(data, "token_embd.weight") + 4, HUGE), "does not follow the tensor before"),
        (lambda data: patched(data, after(data, "token_embd.weight") + 20, b"\xfa"), "unknown tensor type 250"),
        (lambda data: patched(data, after(data, "token_embd.weight") + 20, b"\x0c"), "cannot have the shape.*Q4_K"),
    ],
)
def test_damaged_bytes_are_refused(llama, path, damage, cause):
    path.write_bytes(damage(llama.write(path)[0].read_bytes()))
    with pytest.raises(ModelError, match=rf"model\.gguf.*{cause}"):
        read_gguf([path])


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"general.architecture": "mamba"}, "architecture 'mamba', which is not supported"),
        ({"general.architecture": "clip"}, "a multimodal projector"),
        ({"general.type": "adapter"}, "a LoRA adapter"),
        ({"general.type": "imatrix"}, "an importance matrix"),
        ({"{arch}.expert_count": 8}, "a llama with experts"),
        ({"{arch}.attention.causal": False}, "bidirectional attention"),
        ({"{arch}.rope.scaling.type": "new", "{arch}.rope.scaling.factor": 2.0}, "scales RoPE by 'new'"),
        ({"prism.hadamard.version": 1}, "its key prism.hadamard.version is not known"),
        ({"{arch}.attention.clamp_kqv": 8.0}, "its key llama.attention.clamp_kqv"),
        ({"{arch}.final_logit_softcapping": 30.0}, "its key llama.final_logit_softcapping"),
        ({"{arch}.rope.global.freq_base": 1e6}, "its key llama.rope.global.freq_base"),
        ({"{arch}.hidden_activation": "relu"}, "its key llama.hidden_activation"),
        ({"{arch}.block_count": 2**31}, "llama.block_count is 2147483648"),
        ({"{arch}.block_count": 3}, "no tensor blk.2.attn_norm.weight"),
        ({"{arch}.block_count": 1}, "no use for its tensor blk.1"),
        ({"{arch}.block_count": "two"}, "llama.block_count is of the wrong type"),
        ({"{arch}.context_length": None}, "no llama.context_length"),
        ({"{arch}.attention.head_count_kv": 3}, "head_count_kv is 3, for 4 query heads"),
        ({"{arch}.feed_forward_length": 256}, r"ffn_gate.weight is of shape \(128, 64\)"),
        ({"{arch}.rope.freq_base": float("nan")}, "freq_base is nan"),
        ({"tokenizer.ggml.model": "bert"}, "tokenizer of the kind 'bert'"),
        ({"tokenizer.ggml.pre": "viking"}, "pre-tokenizer 'viking'"),
        ({"tokenizer.ggml.token_type": [1]}, "token_type is of length 1"),
    ],
)
def test_metadata_that_cannot_be_served_is_refused(llama, path, changes, cause):
    llama.metadata = {key: value for key, value in (llama.metadata | changes).items() if value is not None}
    with pytest.raises(ModelError, match=rf"model\.gguf.*{cause}"):
        read_gguf(llama.write(path))


def test_remarks_and_keys_at_their_neutral_value_change_nothing(llama, path):
    spec = read_gguf(llama.write(path)).spec
    llama.metadata |= {"publisher.quantized_by": "us", "{arch}.vocab_size": 259, "{arch}.attention.clamp_kqv": 0.0}
    assert read_gguf(llama.write(path)).spec == spec


def test_a_type_that_is_not_supported_is_named(llama, path):
    assert set(INTEGER_TYPES) == set(BLOCK_TYPES)
    llama.tensors["blk.1.ffn_up.weight"] = gguf_files.Blocks(
        gguf.GGMLQuantizationType.I8, np.zeros((128, 64), np.uint8)
    )
    with pytest.raises(ModelError, match=r"blk.1.ffn_up.weight has the type I8, which is not supported"):
        read_gguf(llama.write(path))


def test_a_split_file_needs_all_its_own_parts(llama, tmp_path):
    parts = llama.write(tmp_path / "model.gguf", split_max_tensors=10, small_first_shard=True)
    assert read_gguf(parts).spec == read_gguf(llama.write(tmp_path / "whole.gguf")).spec
    with pytest.raises(ModelError, match="split in 4, and part 3 is missing"):
        read_gguf([*parts[:2], parts[3]])
    others = llama.write(tmp_path / "other.gguf", split_max_tensors=6)
    with pytest.raises(ModelError, match="not the parts of one model"):
        read_gguf([*parts[:3], others[3]])
    parts[1].unlink()
    with pytest.raises(ModelError, match=r"model-00002-of-00004.gguf: No such file"):
        read_gguf(parts)


def damaged(data, header_size, rng):
    offset = rng.randrange(header_size)
    match rng.randrange(4):
        case 0:
            return data[:offset]
        case 1:
            return data[:offset] + data[offset + rng.randint(1, 8) :]
        case 2:
            return patched(data, offset, bytes([data[offset] ^ 1 << rng.randrange(8)]))
    return patched(data, offset, rng.choice([bytes(4), b"\xff" * 8, b"\xff\xff\xff\x7f", rng.randbytes(4)]))


def open_or_refuse(path):
    """Whether the file opened. Anything but a `ModelError` is a fault."""
    try:
        model = read_gguf([path])
        model.tokenizer.encode("Once upon a time")
        GgufWeights(model).read("layers.0.output")
    except ModelError:
        return False
    return True


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("family", ["llama", "gemma3", "phi3", "qwen3_5_moe"])
def test_a_randomly_damaged_header_opens_or_is_refused(tmp_path, family):
    [path] = gguf_files.convert(gguf_files.original(family)).write(tmp_path / "model.gguf", "Q4_0")
    header_size = min(tensor.offset for tensor in read_gguf([path]).header.tensors.values())
    data, rng, outcomes = path.read_bytes(), random.Random(0), []
    for index in range(150):
        path = path.rename(tmp_path / f"{index}.gguf")
        path.write_bytes(damaged(data, header_size, rng))
        outcomes.append(open_or_refuse(path))
    assert 0 < sum(outcomes) < len(outcomes) / 2


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("family", ["gpt2", "gemma3", "phi3", "granitemoe", "qwen3_5_moe"])
def test_no_absurd_value_takes_memory(tmp_path, family):
    contents = gguf_files.convert(gguf_files.original(family))
    sound = contents.metadata
    for index, key in enumerate(sound):
        for number, value in enumerate([0, -1, 4096, 2**20, 2**32 - 1, 1e38, 1e-44, "text", [1, 2]]):
            contents.metadata = sound | {key: value}
            [path] = contents.write(tmp_path / f"{index}-{number}.gguf", "Q4_0")
            tracemalloc.start()
            try:
                open_or_refuse(path)
                assert tracemalloc.get_traced_memory()[1] < 5e6, (key, value)
            finally:
                tracemalloc.stop()
                path.unlink()
