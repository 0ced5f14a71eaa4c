"""A tokenizer from GGUF gives the ids of the one that the file was made from."""

import io
import random

import pytest
import sentencepiece
import transformers
from gguf import TokenType
from tokenizers import pre_tokenizers

from specdec_core.errors import ModelError
from specdec_core.models import vocabulary
from specdec_core.models.gguf.header import read_header
from specdec_core.models.gguf.tokenizer import build_tokenizer, read_vocabulary
from specdec_core.text.chat import jinja
from tests import gguf_files, tiny

PIECES = [
    *("Hello", " world", "the", "HTTPServer", "camelCase", "'s", "'LL", "naïve", "e\u0301", "Привет", "你好", "नमस्ते"),
    *("7", "42", "1234567", "3.14", "½", "🦙", "👩‍👩‍👧", "...", "/", "{", '"', "_", "\x00", "\u00a0"),
    *(" ", " ", "  ", "     ", "\t", "\n", "\n\n", "\r\n"),
]


def hard_texts(*more_pieces):
    rng = random.Random(0)
    return ["", *("".join(rng.choices([*PIECES, *more_pieces], k=rng.randint(1, 12))) for _ in range(500))]


@pytest.fixture
def stored(tmp_path):
    """Metadata as it is read back from a file."""

    def store(metadata, architecture="llama"):
        return read_header(gguf_files.Contents(architecture, metadata, {}).write(tmp_path / "model.gguf")).metadata

    return store


def assert_same_ids(ours, theirs, texts):
    for text in texts:
        ids = theirs.encode(text)
        assert ours.encode(text) == ids, text
        assert ours.backend_tokenizer.decode(ids) == theirs.backend_tokenizer.decode(ids), text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "pre"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "smollm"),
        ("HuggingFaceTB/SmolLM3-3B", "smaug-bpe"),
        ("ibm-granite/granite-3.1-1b-a400m-instruct", "refact"),
        ("openai-community/gpt2", "gpt-2"),
    ],
)
def test_a_real_tokenizer_gives_the_same_ids_and_pairs_with_its_original(stored, model, pre):
    # As tokenizer.json has it. AutoTokenizer drops the rule by which SmolLM2 cuts digits off.
    original = transformers.PreTrainedTokenizerFast.from_pretrained(model)
    ours = build_tokenizer(stored(gguf_files.vocabulary(original, len(original) + 64, pre)))
    assert_same_ids(ours, original, hard_texts(*list(original.get_added_vocab())[:5]))
    assert vocabulary.difference(ours, original) is None
    assert vocabulary.text_fingerprint(ours) == vocabulary.text_fingerprint(original)


@pytest.mark.parametrize(("kind", "pre"), [("Qwen2Tokenizer", "qwen2"), ("Qwen3_5Tokenizer", "qwen35")])
def test_qwens_rules_are_those_of_transformers(stored, kind, pre):
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    original = getattr(transformers, kind)().train_new_from_iterator(hard_texts(), 600, initial_alphabet=alphabet)
    original.add_tokens(["<think>"])
    ours = build_tokenizer(stored(gguf_files.vocabulary(original, 640, pre)))
    assert_same_ids(ours, original, hard_texts("<think>", "<|endoftext|>"))
    assert ours.backend_tokenizer.get_vocab() == original.get_vocab()
    assert vocabulary.text_fingerprint(ours) == vocabulary.text_fingerprint(original)


def with_tokens(tokens, template):
    """A byte vocabulary that starts with `tokens`. All are typed NORMAL."""
    metadata = gguf_files.vocabulary(tiny.byte_tokenizer())
    tokens = [*tokens, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    fields = {"tokens": tokens, "token_type": [int(TokenType.NORMAL)] * len(tokens)}
    kept = {key: value for key, value in metadata.items() if not key.endswith("_token_id")}
    return (
        kept | {f"tokenizer.ggml.{key}": value for key, value in fields.items()} | {"tokenizer.chat_template": template}
    )


def test_marks_that_the_template_writes_are_single_tokens_even_if_typed_normal(stored):
    marks = ["<|im_start|>", "<|user|>", "<start_of_turn>", "[INST]", "</think>"]
    template = "<|im_start|>{{ '<|' + messages[0].role + '|>' }}<start_of_turn>[INST]</think>"
    tokenizer = build_tokenizer(stored(with_tokens([*marks, "<br>", "[0]"], template)))
    assert tokenizer.encode("".join(marks)) == list(range(len(marks)))
    assert len(tokenizer.encode("<br>[0]")) == len("<br>[0]")


@pytest.mark.parametrize(("tokens", "end_ids"), [(["<|end|>"], {0}), (["<|end|>", "<|return|>", "<|call|>"], {1, 2})])
def test_the_end_of_a_harmony_message_does_not_end_the_reply(stored, tokens, end_ids):
    assert read_vocabulary(stored(with_tokens(tokens, "Hi"))).end_ids == end_ids


def test_ollamas_list_of_end_tokens_counts(stored):
    metadata = with_tokens(["<a>", "<b>"], "Hi") | {"tokenizer.ggml.eos_token_ids": [1, 9999]}
    assert read_vocabulary(stored(metadata)).end_ids == {1}


def train_sentencepiece(**options):
    """The model, and its metadata as the converter writes it."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(text for text in hard_texts() if "🦙" not in text),  # so that it falls back on bytes
        model_writer=model,
        model_type="bpe",
        vocab_size=450,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
        **options,
    )
    original = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    tokens, scores = original.id_to_piece(list(range(450))), original.get_score(list(range(450)))
    types = [TokenType.BYTE if original.is_byte(index) else TokenType.NORMAL for index in range(450)]
    types[:3] = TokenType.UNKNOWN, TokenType.CONTROL, TokenType.CONTROL
    for index in map(tokens.index, options.get("user_defined_symbols", ())):
        tokens[index], scores[index], types[index] = tokens[index].replace("▁", " "), -1000.0, TokenType.USER_DEFINED
    fields = {"model": "llama", "tokens": tokens, "scores": scores, "token_type": list(map(int, types))}
    return original, {f"tokenizer.ggml.{key}": value for key, value in (fields | {"bos_token_id": 1}).items()}


@pytest.mark.parametrize("architecture", ["llama", "phi3", "gemma3"])
def test_sentencepiece_gives_the_same_ids(stored, architecture):
    if architecture == "gemma3":
        original, metadata = train_sentencepiece(add_dummy_prefix=False, user_defined_symbols=["▁▁", "▁▁▁", "\n\n"])
        metadata["tokenizer.ggml.add_space_prefix"] = False
    else:
        original, metadata = train_sentencepiece()
    ours = build_tokenizer(stored(metadata, architecture))
    for text in hard_texts():
        # transformers' Llama tokenizer lets a leading space stand for the one that SentencePiece adds.
        seen = text.removeprefix(" ") if architecture == "llama" else text
        if seen:
            assert ours.encode(text) == original.encode(seen, add_bos=True), text
            assert ours.backend_tokenizer.decode(ours.encode(text)) == seen


def test_llama_and_phi3_differ_in_the_text_after_a_special_token(stored):
    original, metadata = train_sentencepiece()
    llama = build_tokenizer(stored(metadata))
    merges = gguf_files.merges_of(llama)
    theirs = transformers.LlamaTokenizer(llama.backend_tokenizer.get_vocab(), merges, add_bos_token=True)
    assert_same_ids(llama, theirs, hard_texts("<s>", "</s>"))
    phi3 = build_tokenizer(stored(metadata, "phi3"))
    assert phi3.encode("</s>\n Hello") == [1, 2, *original.encode("Hello")]


def test_the_ends_of_a_turn_are_known_by_id_and_by_name(stored):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_tokens(["</s>", "<|eot_id|>", "<|over|>"])
    metadata = gguf_files.vocabulary(tokenizer) | {"tokenizer.ggml.eom_token_id": len(tokenizer) - 1}
    ends = tokenizer.convert_ids_to_tokens(sorted(read_vocabulary(stored(metadata)).end_ids))
    assert ends == ["<|endoftext|>", "<|im_end|>", "<|eot_id|>", "<|over|>"]


@pytest.mark.parametrize(
    ("pre", "stated", "has_bos"),
    [("gpt-2", None, False), ("gpt-2", True, True), ("llama-bpe", None, True), ("llama-bpe", False, False)],
)
def test_bos_is_added_as_the_file_says_or_else_as_its_family_does(stored, pre, stated, has_bos):
    metadata = gguf_files.vocabulary(tiny.byte_tokenizer(), pre=pre) | {"tokenizer.ggml.bos_token_id": 1}
    tokenizer = build_tokenizer(stored(metadata | ({} if stated is None else {"tokenizer.ggml.add_bos_token": stated})))
    assert tokenizer.encode("Hi") == [1] * has_bos + tokenizer.encode("Hi", add_special_tokens=False)


def test_chat_templates_see_the_special_tokens_and_are_chosen_by_name(stored):
    templates = {"tokenizer.chat_templates": ["tool_use"], "tokenizer.chat_template.tool_use": "tools{{ eos_token }}"}
    tokenizer = build_tokenizer(stored(gguf_files.vocabulary(tiny.byte_tokenizer()) | templates))
    messages = [{"role": "user", "content": "Hi"}]
    assert jinja.render(tokenizer.chat_template, messages, None, {}) == "<|im_start|>user\nHi<|im_end|>\n"
    assert jinja.render(tokenizer.chat_template, messages, [{}], tokenizer.special_tokens_map) == "tools<|im_end|>"


def test_a_merge_that_the_vocabulary_lacks_is_refused(stored):
    with pytest.raises(ModelError, match="merges is a list with 'a b'"):
        build_tokenizer(stored(gguf_files.vocabulary(tiny.byte_tokenizer()) | {"tokenizer.ggml.merges": ["a b"]}))
