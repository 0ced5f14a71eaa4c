from hypothesis import given, settings
from hypothesis import strategies as st

from specdec_core.text.stops import StopScanner

words = st.text("ab", min_size=1, max_size=4)


@settings(max_examples=300)
@given(st.lists(words, max_size=8), st.lists(words, max_size=3))
def test_text_ends_before_the_first_stop_that_a_piece_completes(pieces, stops):
    scanner, sent, seen = StopScanner(stops), "", ""
    for piece in pieces:
        sent += scanner.push(piece)
        seen += piece
        starts = [seen.find(stop) for stop in stops if stop in seen]
        assert (scanner.match is not None) == bool(starts)
        if starts:
            assert sent == seen[: min(starts)]
            assert seen.startswith(scanner.match, len(sent))
            return
    assert sent + scanner.flush() == seen


def test_only_a_possible_start_is_held_back():
    scanner = StopScanner(["END"])
    assert [scanner.push(piece) for piece in ("an E", "N", "Ough")] == ["an ", "", "ENOugh"]


def test_a_match_made_while_stopping_was_forbidden_never_counts():
    scanner = StopScanner(["ab", "abc"])
    assert scanner.push("ab", may_stop=False) + scanner.push("x") == "abx"
    assert scanner.match is None
