import pytest

from assets_pkg.errors import InputError
from assets_pkg.io.delimited_text import read_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("text", ["naïve,Größe\n", "_a,×,–1\n", 'source = "ÀÉ"\n', "€", ""])
def test_text_is_decoded_exactly(text, encoding, tmp_path):
    path = tmp_path / "table.csv"
    path.write_text(text, encoding, newline="\r\n")
    assert read_text(path, 100) == text


@pytest.mark.parametrize("text", [",−1,kind,calm\n−1,0.5,-0.25\n", "adapter,factor\n×,A\n×,B\n", "温暖,σ\n"])
def test_valid_utf8_is_never_read_as_windows_1252(text, tmp_path):
    path = tmp_path / "table.csv"
    path.write_text(text, "utf-8")
    assert read_text(path, 100) == text


@pytest.mark.parametrize("content", [b"PK\x03\x04\0\0", b"a,\x81", "a,b".encode("utf-16-le")])
def test_binary_file_is_rejected(content, tmp_path):
    path = tmp_path / "table.csv"
    path.write_bytes(content)
    with pytest.raises(InputError, match="is not text"):
        read_text(path, 100)
