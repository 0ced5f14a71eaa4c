import pytest

from specdec_core.cache import cache_folder
from specdec_core.errors import ConfigError
from specdec_core.files import read_text, write_atomically

TEXT = "김치 🦊\nline\u2028and\x85more\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_only_the_encoding_and_the_line_ends_change(tmp_path, encoding):
    (tmp_path / "f").write_bytes(TEXT.replace("\n", "\r\n").encode(encoding))
    assert read_text(tmp_path / "f") == TEXT


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["一 is one\n", "“Quoted” first\n", "Привет, как дела?\n"])
def test_utf_16_needs_no_mark_whatever_it_begins_with(tmp_path, text, encoding):
    (tmp_path / "f").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "f") == text


def test_joined_files_lose_each_mark(tmp_path):
    (tmp_path / "f").write_bytes(TEXT.encode("utf-8-sig") * 2)
    assert read_text(tmp_path / "f") == TEXT * 2


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"a\r\nb\r\n\xe9\r\n", "f:3: not valid UTF-8"),
        (b"\xef\xbb\xbfa\nb\xe9\n", "f:2: not valid UTF-8;"),
        ("Was heißt das?\n ".encode("cp1252"), "f:1: not valid UTF-8"),  # these bytes are valid UTF-16 too
        (b"PK\0\0\0\0\0", "f: not a text file"),
        (b"one stray zero\0\n", "f: not a text file"),
    ],
)
def test_what_cannot_be_read_for_sure_is_refused(tmp_path, data, message):
    (tmp_path / "f").write_bytes(data)
    with pytest.raises(ConfigError, match=message):
        read_text(tmp_path / "f")


def test_a_folder_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="Is a directory"):
        read_text(tmp_path)


def test_what_we_write_is_private_and_replaces_the_old_file(tmp_path):
    path = tmp_path / "state" / "f"
    write_atomically(path, "old")
    path.chmod(0o644)
    write_atomically(path, "김치")
    assert path.read_text(encoding="utf-8") == "김치"
    assert (path.stat().st_mode & 0o777, path.parent.stat().st_mode & 0o777) == (0o600, 0o700)


def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(tmp_path):
    write_atomically(tmp_path / "f", b"old")
    with pytest.raises(UnicodeEncodeError):
        write_atomically(tmp_path / "f", "\udc80")
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("f", b"old")]


def test_a_cache_folder_that_others_could_enter_becomes_private(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / "specdec").mkdir(mode=0o755)
    assert cache_folder().stat().st_mode & 0o777 == 0o700
