import json

import pytest
from safetensors import safe_open

from tests.files import data_of, entry, raw_safetensors

METADATA = {"ss_tag_frequency": '{"a": {"b": 1}}', "sshs_model_hash": "00", "lora_adapter_metadata": "{}"}


@pytest.fixture
def source(tmp_path):
    # The narrow tensor comes first, which is not the order that a fresh file would have.
    header = {"__metadata__": METADATA, "z": entry("U8", [3], 0, 3), "a": entry("F32", [1], 3, 7)}
    return raw_safetensors(tmp_path / "in.safetensors", header, b"1234567")


def metadata_of(path):
    return safe_open(path, "np").metadata()


def test_show_gives_raw_values_as_json_and_opened_ones_as_text(cli, source):
    assert cli("meta", "show", source, "--json").record["metadata"] == METADATA
    assert '"b": 1' in cli("meta", "show", source).out


def test_set_keeps_the_data_and_its_hash(cli, source, tmp_path):
    out = tmp_path / "out.safetensors"
    cli("meta", "set", source, "title=a=b", "-o", out)
    assert metadata_of(out) == METADATA | {"title": "a=b", "format": "pt"}
    assert data_of(out) == b"1234567"


def test_strip_keeps_what_changes_loading(cli, source):
    cli("meta", "strip", source, "ss_*", "--in-place")
    assert set(metadata_of(source)) == {"sshs_model_hash", "lora_adapter_metadata", "format"}
    cli("meta", "strip", source, "--in-place")
    assert metadata_of(source) == {"lora_adapter_metadata": "{}", "format": "pt"}
    assert data_of(source) == b"1234567"


def test_an_edit_needs_somewhere_to_go(cli, source, tmp_path):
    before = source.read_bytes()
    assert "--in-place" in cli("meta", "strip", source, code=2).err
    assert "also an input" in cli("meta", "strip", source, "-o", source, "--force", code=1).err
    assert "convert" in cli("meta", "strip", source, "-o", tmp_path / "x.gguf", code=1).err
    assert json.loads(cli("meta", "strip", source, "--in-place", "--dry-run", "--json").out)["dry_run"]
    assert source.read_bytes() == before
