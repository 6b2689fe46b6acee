import pytest

import weightsmith as ws
from tests.files import entry, raw_safetensors

POINTER = "version https://git-lfs.github.com/spec/v1\r\noid sha256:00\r\nsize 6938078334\r\n"


@pytest.mark.parametrize(
    ("content", "code", "words"),
    [
        (b"", "empty", "0 bytes"),
        (bytes(9000), "zeros", "zeros"),
        (POINTER.encode(), "lfs", "6,938,078,334 bytes"),
        (POINTER.encode("utf-16"), "lfs", "git lfs pull"),
        ("\n<!DOCTYPE html><TITLE>Log in &amp; retry</TITLE>".encode("utf-8-sig"), "html", "Log in & retry"),
        (b'{"error": "Unauthorized"}', "json", "Unauthorized"),
        (b"Entry not found", "text", "Entry not found"),
        (b"\x89PNG\r\n\x1a\n" + bytes(20), "unknown", "PNG"),
        (b"\x10\0\0", "header", "cut short"),
        (b'\x10\x01\0\0\0\0\0\0{"a"', "truncated", "12 of 280 bytes"),
        (b'\0\0\0\x40\0\0\0\0{"a"', "limit", "100,000,000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_holds_no_weights_is_named_for_what_it_is(tmp_path, content, code, words):
    path = tmp_path / "model.safetensors"
    path.write_bytes(content)
    with pytest.raises(ws.BadFileError, match=words) as caught:
        ws.open(path)
    assert caught.value.code == code


def test_a_header_length_that_spells_a_pickle_is_still_safetensors(tmp_path):
    import json

    header = json.dumps({"w": entry("U8", [1], 0, 1)}).encode().ljust(0x0280)
    assert ws.open(raw_safetensors(tmp_path / "model.ckpt", header, b"x")).origin.format == "safetensors"
