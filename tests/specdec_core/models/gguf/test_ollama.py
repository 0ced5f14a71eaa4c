"""Files from Ollama's own converter give their original's logits."""

import numpy as np
import pytest

from specdec_core.errors import ModelError
from specdec_core.models.gguf.model import read_gguf
from tests import families, gguf_files, tiny
from tests.specdec_core.weights.gguf.test_reader import assert_computes_as_transformers

VISION = {"v.blk.0.attn_q.weight": np.ones((4, 32), np.float32), "mm.mm_soft_emb_norm.weight": np.ones(8, np.float32)}


@pytest.mark.parametrize("context", [32768, 131072])
def test_gemma3(tmp_path, context):
    full = {"rope_type": "linear", "factor": 8.0} if context == 131072 else {"rope_type": "default"}
    ropes = {"full_attention": full | {"rope_theta": 5e5}, "sliding_attention": {"rope_theta": 2e3}}
    fields = gguf_files.AS_GGUF_ASSUMES["gemma3"] | {"max_position_embeddings": context, "rope_parameters": ropes}
    folder = tiny.save(families.build("gemma3", **fields), tmp_path / "original")
    contents = gguf_files.convert(folder)
    metadata = {key: value for key, value in contents.metadata.items() if "rope" not in key and "epsilon" not in key}
    metadata |= {"{arch}.rope.global.freq_base": 5e5, "{arch}.rope.local.freq_base": 2e3}
    metadata |= {"{arch}.final_logit_softcapping": 30.0, "{arch}.vision.block_count": 1}
    metadata["tokenizer.ggml.tokens"] += ["<image_soft_token>"]
    metadata["tokenizer.ggml.token_type"] += [3]
    files = gguf_files.Contents("gemma3", metadata, contents.tensors | VISION).write(tmp_path / "blob")
    assert_computes_as_transformers(files, folder)
    assert read_gguf(files).tokenizer.backend_tokenizer.get_vocab_size() == tiny.VOCAB_SIZE


def test_qwen3_5(tmp_path):
    folder = families.saved("qwen3_5")
    contents = gguf_files.convert(folder)
    del contents.metadata["{arch}.attention.recurrent_layers"]
    contents.metadata |= {
        "{arch}.full_attention_interval": 3,
        "{arch}.attention.head_count_kv": [0, 0, 2],
        "{arch}.ssm.v_head_reordered": True,
        "{arch}.rope.mrope_section": [2, 1, 1],
    }
    tensors = {name.replace("ssm_dt.bias", "ssm_dt"): tensor for name, tensor in contents.tensors.items()}
    contents.tensors = tensors | VISION | {"mtp.fc.weight": np.ones((64, 128), np.float32)}
    assert_computes_as_transformers(contents.write(tmp_path / "blob"), folder)

    contents.metadata["{arch}.ssm.v_head_reordered"] = False
    with pytest.raises(ModelError, match=r"its key qwen35\.ssm\.v_head_reordered"):
        read_gguf(contents.write(tmp_path / "other blob"))


def test_gpt_oss(tmp_path):
    folder = families.saved("gpt_oss")
    contents = gguf_files.convert(folder)
    del contents.metadata["{arch}.rope.scaling.type"]
    names = {"attn_output": "attn_out", "post_attention_norm": "ffn_norm", "attn_sinks.weight": "attn_sinks"}
    for ours, theirs in names.items():
        contents.tensors = {name.replace(ours, theirs): tensor for name, tensor in contents.tensors.items()}
    contents.architecture = "gptoss"
    assert_computes_as_transformers(contents.write(tmp_path / "blob"), folder)
