import json

import numpy as np
import pytest
import torch
from torch import nn

import weightsmith as ws
from tests.burn import arrays, every_kind, expected, live_kinds, of_shapes, read_bpk, saved, seeded, stored, write_bpk


@pytest.fixture
def to_burn(tmp_path):
    """Convert a model, require an exact way back through the file, and give the arrays that Burn would see."""

    def convert(model):
        ws.convert(saved(model, tmp_path / "m.safetensors"), tmp_path / "m.bpk")
        assert stored(ws.open(tmp_path / "m.bpk").apply(ws.BurnToPyTorch())) == expected(model)
        return read_bpk(tmp_path / "m.bpk")

    return convert


def linear(burn, path, inputs):
    return inputs @ burn[f"{path}.weight"] + burn.get(f"{path}.bias", 0)


def sigmoid(values):
    return 1 / (1 + np.exp(-values))


def test_each_kind_gets_burns_names_and_orientation(to_burn):
    model = every_kind()
    del model["attn"], model["memory"]
    wanted = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    del wanted["stats.num_batches_tracked"]
    wanted |= {f"{path}.weight": wanted[f"{path}.weight"].T for path in ("fc1", "square", "head")}
    for path in ("stats", "ln", "gn", "instance_norm"):
        wanted |= {f"{path}.gamma": wanted.pop(f"{path}.weight"), f"{path}.beta": wanted.pop(f"{path}.bias")}
    wanted |= {"rms.gamma": wanted.pop("rms.weight"), "prelu.alpha": wanted.pop("prelu.weight")}
    np.testing.assert_equal(to_burn(model), wanted)


def test_the_account_and_the_metadata_say_what_was_done(tmp_path):
    model = every_kind()
    result = ws.convert(saved(model, tmp_path / "m.safetensors"), tmp_path / "m.bpk")
    assert list(result.dropped) == ["stats.num_batches_tracked"]
    assert result.changed["head.weight"] == "transposed, as a Linear by its name"
    assert result.kept == {"embed.weight": "not transposed: embedding by its name"}
    assert model.state_dict().keys() <= {*result.tensors, *result.renamed, *result.changed, *result.dropped}
    metadata = ws.open(tmp_path / "m.bpk").metadata
    kinds = live_kinds(model)
    kinds["attn.output"] = kinds.pop("attn.out_proj")
    assert metadata["weightsmith.layout"] == "burn"
    assert kinds.items() <= json.loads(metadata["weightsmith.module_kinds"]).items()


@pytest.mark.parametrize("settings", [{}, {"bias": False}, {"kdim": 3, "vdim": 3}])
def test_split_attention_computes_the_same(to_burn, settings):
    model = seeded(nn.ModuleDict({"attn": nn.MultiheadAttention(4, 1, **settings)}))
    burn, queries, context = to_burn(model), torch.randn(5, 4), torch.randn(2, settings.get("kdim", 4))
    query = linear(burn, "attn.query", queries.numpy())
    key, value = (linear(burn, f"attn.{name}", context.numpy()) for name in ("key", "value"))
    scores = torch.from_numpy(query @ key.T / 2).softmax(1).numpy()
    wanted = model.attn(queries, context, context)[0].detach()
    np.testing.assert_allclose(linear(burn, "attn.output", scores @ value), wanted, atol=1e-4)


def run_as_burn(burn, path, steps):
    hidden = cell = np.zeros(4, np.float32)
    for step in steps:
        gates = {name.split(".")[-3] for name in burn}
        fed = {gate: linear(burn, f"{path}.{gate}.input_transform", step) for gate in gates}
        held = {gate: linear(burn, f"{path}.{gate}.hidden_transform", hidden) for gate in gates}
        opened = {gate: sigmoid(fed[gate] + held[gate]) for gate in gates}
        if "cell_gate" in gates:
            cell = opened["forget_gate"] * cell + opened["input_gate"] * np.tanh(fed["cell_gate"] + held["cell_gate"])
            hidden = opened["output_gate"] * np.tanh(cell)
        elif "new_gate" in gates:
            new = np.tanh(fed["new_gate"] + opened["reset_gate"] * held["new_gate"])
            hidden = new + opened["update_gate"] * (hidden - new)
        else:
            hidden = np.tanh(fed["gate"] + held["gate"])
        yield hidden


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize(("depth", "two_way", "bias"), [(1, False, True), (1, True, False), (2, True, True)])
def test_split_recurrent_layers_compute_the_same(to_burn, layer, depth, two_way, bias):
    model = seeded(nn.ModuleDict({"rnn": layer(3, 4, depth, bias=bias, bidirectional=two_way)}))
    burn, inputs = to_burn(model), torch.randn(5, 3)
    steps = inputs.numpy()
    for path in ["rnn"] if depth == 1 else ["rnn.0", "rnn.1"]:
        outputs = [list(run_as_burn(burn, f"{path}.forward" if two_way else path, steps))]
        outputs += [list(run_as_burn(burn, f"{path}.reverse", steps[::-1]))[::-1]] if two_way else []
        steps = np.hstack(outputs)
    np.testing.assert_allclose(steps, model.rnn(inputs)[0].detach(), atol=1e-4)


class LayerScale(nn.Module):
    def __init__(self, *leaves):
        super().__init__()
        for leaf in leaves:
            self.register_parameter(leaf, nn.Parameter(torch.zeros(4)))


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.Linear(4, 4),
        lambda: nn.LSTM(3, 4, 2),
        lambda: nn.MultiheadAttention(4, 2),
        lambda: nn.ModuleList([nn.GRU(3, 4), nn.GRU(4, 4), nn.LSTMCell(4, 4)]),
        lambda: nn.ModuleDict({name: nn.Linear(4, 4) for name in ("query", "key", "value", "output")}),
        lambda: nn.ModuleDict({"LayerNorm": LayerScale("gamma", "beta"), "x": LayerScale("gamma")}),
        lambda: nn.ModuleDict({"snake": LayerScale("alpha"), "ln": nn.LayerNorm((2, 3))}),
        lambda: nn.TransformerDecoderLayer(4, 2, 8),
    ],
)
def test_the_way_back_is_exact_where_names_could_mislead(to_burn, build):
    assert to_burn(seeded(build()))


@pytest.mark.parametrize(
    ("layer", "reason"),
    [(nn.LSTM(3, 4, proj_size=2), "proj_size"), (nn.MultiheadAttention(4, 2, add_bias_kv=True), "bias_k")],
)
def test_a_layer_that_burn_lacks_is_refused_by_name(tmp_path, layer, reason):
    model = ws.open(saved(nn.ModuleDict({"odd": layer}), tmp_path / "m.safetensors"))
    with pytest.raises(ws.RefusedError, match=f"layer odd has .*{reason}"):
        model.apply(ws.PyTorchToBurn())
    assert "odd.weight_hr_l0" in (result := model.apply(ws.PyTorchToBurn({"odd": "other"}))) or "odd.bias_k" in result


def test_a_file_from_burn_needs_no_record(tmp_path, to_burn):
    model = every_kind()
    foreign = ws.open(write_bpk(tmp_path / "foreign.bpk", to_burn(model)))
    assert stored(foreign.apply(ws.BurnToPyTorch({"memory": "lstm"}))) == expected(model)
    assert "memory.1.weight_ih_l0_reverse" in foreign.apply(ws.BurnToPyTorch())


def test_nothing_is_transposed_twice(tmp_path):
    model = ws.open(saved(every_kind(), tmp_path / "m.safetensors"))
    burn = model.apply(ws.PyTorchToBurn())
    assert stored(burn.apply(ws.PyTorchToBurn())) == stored(burn)
    assert stored(model.apply(ws.BurnToPyTorch())) == stored(model)
    assert stored(burn.apply(ws.BurnToPyTorch() | ws.BurnToPyTorch())) == expected(every_kind())


def test_an_unmarked_file_is_taken_at_the_users_word(tmp_path):
    model = of_shapes({"a.weight": (4, 4), "a.bias": (4,)})
    assert (model.apply(ws.BurnToPyTorch())["a.weight"].numpy() == model["a.weight"].numpy().T).all()


def test_recorded_kinds_follow_renames(tmp_path):
    model = of_shapes({"a.weight": (4, 4), "b.weight": (4, 4)})
    swap = ws.Rename({"^a": "c", "^b": "a", "^c": "b"})
    ws.save(model.apply(ws.PyTorchToBurn({"a": "linear", "b": "embedding"}) | swap), tmp_path / "m.bpk")
    assert stored(ws.open(tmp_path / "m.bpk").apply(swap | ws.BurnToPyTorch())) == stored(model)


def test_two_tensors_never_land_on_one_name():
    model = of_shapes({"a.in_proj_weight": (12, 4), "a.key.weight": (4, 4)})
    with pytest.raises(ws.RefusedError, match=r"two tensors would be named a\.key\.weight"):
        model.apply(ws.PyTorchToBurn())


@pytest.mark.parametrize(
    "metadata", [{"weightsmith.layout": "jax"}, {"weightsmith.layout": "burn", "weightsmith.module_kinds": "[1]"}]
)
def test_a_damaged_record_is_refused(tmp_path, metadata):
    with pytest.raises(ws.BadFileError, match="metadata key"):
        ws.convert(write_bpk(tmp_path / "m.bpk", arrays({"a": (1,)}), metadata=metadata), tmp_path / "m.safetensors")


def test_only_what_was_split_is_joined(tmp_path):
    lone = of_shapes({"attn.in_proj_weight": (12, 4)})
    assert stored(lone.apply(ws.PyTorchToBurn() | ws.BurnToPyTorch())) == stored(lone)
    bert = arrays({f"self.{name}.weight": (4, 4) for name in ("query", "key", "value")})
    assert ws.open(write_bpk(tmp_path / "m.bpk", bert)).apply(ws.BurnToPyTorch()).keys() == bert.keys()
