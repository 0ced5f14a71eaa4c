import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers, processors

from specdec_core.text.codec import Codec
from specdec_core.text.detokenizer import Detokenizer
from specdec_core.text.escaping import ControlTokens
from tests import tiny

BYTES = Codec(tiny.byte_tokenizer().backend_tokenizer)


def sentencepiece():
    """Llama 2's kind: a space belongs to the token after it, and unknown characters fall back to bytes."""
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "▁b"]
    model = models.BPE({piece: i for i, piece in enumerate(pieces)}, [("▁", "a"), ("▁", "b")], byte_fallback=True)
    tokenizer = Tokenizer(model)
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", len(pieces))])
    return Codec(tokenizer)


PIECES = sentencepiece()


def pieces_of(codec, ids, preceding=()):
    detokenizer = Detokenizer(codec, preceding)
    return [*map(detokenizer.push, ids), detokenizer.flush()]


def encode(codec, text):
    return codec.encode(text, add_special_tokens=False)


@pytest.mark.parametrize("codec", [BYTES, PIECES])
def test_no_piece_holds_half_a_character(codec):
    text = "a 김치 🦊 𝄞 b" * 3
    assert "".join(pieces_of(codec, encode(codec, text))) == text


@settings(max_examples=300)
@given(st.lists(st.integers(0, tiny.VOCAB_SIZE + 5), max_size=24))
def test_any_tokens_join_up_to_their_decoding(ids):
    assert "".join(pieces_of(BYTES, ids)) == BYTES.tokenizer.decode(ids, skip_special_tokens=True)


def test_a_completion_keeps_its_leading_space():
    first, second = encode(PIECES, "a b")
    assert "".join(pieces_of(PIECES, [second], [first])) == " b"
    assert PIECES.token_text(second) == " b"


@pytest.mark.parametrize("cut", range(1, 9))
def test_none_of_the_prompt_leaks_into_the_text(cut):
    assert "".join(pieces_of(BYTES, encode(BYTES, "ok"), encode(BYTES, "x🦊🦊")[:cut])) == "ok"


def test_an_invalid_byte_after_sent_bytes_loses_nothing():
    ids = [*"é".encode(), 0xFF, *encode(PIECES, "a b")]
    assert "".join(pieces_of(PIECES, ids)) == "é\ufffd a b"


@pytest.mark.parametrize("codec", [BYTES, PIECES])
def test_the_bytes_of_tokens_are_exact(codec):
    text = "".join(map(chr, range(33, 0x180))) + " 🦊\n"
    assert b"".join(map(codec.token_bytes, encode(codec, text))).lstrip() == text.encode()


@pytest.mark.parametrize("codec", [BYTES, PIECES])
def test_lone_bytes_and_replacement_characters_come_out_as_they_go(codec):
    first, second, third = encode(codec, "\ufffd")[-3:]
    assert pieces_of(codec, [second] * 5000) == ["\ufffd"] * 5000 + [""]
    assert pieces_of(codec, [first] * 5000) == [""] + ["\ufffd"] * 5000
    assert pieces_of(codec, [first, second, third] * 2000) == ["", "", "\ufffd"] * 2000 + [""]


def test_a_prompt_that_spells_the_start_token_gets_no_second():
    start = PIECES.special_ids["<s>"]
    for text in ("a b", "<s>a b"):
        assert PIECES.encode(text, add_special_tokens=True) == [start, *encode(PIECES, "a b")]


def test_a_quoted_token_gains_no_space():
    ids = encode(PIECES, ControlTokens(["<s>"]).escape("a <s>b<s>"))
    assert PIECES.special_ids["<s>"] not in ids
    assert PIECES.decode(ids) == "a <s>b<s>"
