import pytest
import torch
from safetensors.torch import load_file

import weightsmith as ws
from tests.pickled import assert_holds, saved

VECTORS, WIDE = torch.randn(3, 768), torch.randn(3, 1280)


def plain(tmp_path, value):
    (tmp_path / "word.pt").write_bytes(saved(value))
    return ws.open(tmp_path / "word.pt").apply(ws.PlainEmbedding())


@pytest.mark.parametrize(
    "value",
    [
        {"string_to_token": {"*": 265}, "string_to_param": {"*": torch.nn.Parameter(VECTORS)}, "step": 500},
        {"string_to_token": {"*": torch.tensor(265)}, "string_to_param": torch.nn.ParameterDict({"*": VECTORS})},
        {"emb_params": VECTORS},
        {"<toy>": VECTORS},
    ],
    ids=["a1111", "original", "already plain", "diffusers"],
)
def test_converting_an_embedding_gives_emb_params_alone(cli, tmp_path, value):
    (tmp_path / "word.pt").write_bytes(saved(value))
    cli("convert", tmp_path / "word.pt", "-o", tmp_path / "word.safetensors")
    ((name, vectors),) = load_file(tmp_path / "word.safetensors").items()
    assert name == "emb_params"
    assert torch.equal(vectors, VECTORS)


def test_a_lone_vector_becomes_a_row_and_its_word_is_kept(tmp_path):
    embedding = plain(tmp_path, {"<toy>": VECTORS[0]})
    assert_holds(embedding, {"emb_params": VECTORS[:1]})
    assert embedding.metadata["modelspec.trigger_phrase"] == "<toy>"


def test_sdxl_keeps_one_tensor_for_each_encoder(tmp_path):
    pair = {"clip_l": VECTORS, "clip_g": WIDE}
    assert_holds(plain(tmp_path, {"string_to_param": {"*": pair}}), pair)
    assert_holds(plain(tmp_path, pair), pair)


def test_several_words_are_refused_and_other_files_pass(tmp_path):
    with pytest.raises(ws.RefusedError, match="2 words"):
        plain(tmp_path, {"string_to_param": {"a": VECTORS, "b": VECTORS}})
    assert_holds(plain(tmp_path, {"weight": VECTORS}), {"weight": VECTORS})
