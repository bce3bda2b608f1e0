"""Text files, as editors on any system save them."""

import pytest

from whimbrel.core.errors import SettingsError
from whimbrel.core.text_file import read_text

TEXT = "Knots and ruffs — naïve 🐦\n" * 8


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_files_are_read_as_people_save_them(tmp_path, encoding, newline):
    (path := tmp_path / "text").write_text(TEXT, encoding, newline=newline)
    assert read_text(path) == TEXT


def test_an_old_encoding_is_not_guessed(tmp_path):
    (path := tmp_path / "text").write_text("plain\ncafé", "cp1252")
    with pytest.raises(SettingsError, match=r"line 2 .* save it as UTF-8"):
        read_text(path)


def test_utf_16_that_was_cut_short_is_refused(tmp_path):
    (path := tmp_path / "text").write_bytes(TEXT.encode("utf-16")[:-3])
    with pytest.raises(SettingsError, match=r"line 8 is not valid UTF-16"):
        read_text(path)


def test_other_separators_are_not_line_ends(tmp_path):
    (path := tmp_path / "text").write_text(text := "a\u2028b\x85c\x0cd", "utf-8")
    assert read_text(path) == text
