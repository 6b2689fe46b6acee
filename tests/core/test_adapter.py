import pytest

import weightsmith as ws
from tests.files import noise
from weightsmith.core.adapter import renamed


class Suffix(ws.Adapter):
    def __init__(self, suffix):
        self.suffix = suffix

    def __call__(self, checkpoint):
        return renamed(checkpoint, lambda name: name + self.suffix)


@pytest.fixture
def model():
    return ws.Checkpoint({"a": ws.InMemory(noise(2)), "b": ws.InMemory(noise(3))})


def test_a_chain_runs_in_order_and_accounts_from_first_name_to_last(model):
    result = model.apply(Suffix(".x") | Suffix(".y"))
    assert list(result) == ["a.x.y", "b.x.y"]
    assert result.account.renamed == {"a": "a.x.y", "b": "b.x.y"}
    assert list(model) == ["a", "b"]


def test_two_tensors_cannot_land_on_one_name(model):
    with pytest.raises(ws.RefusedError, match="both a and b would be named c"):
        renamed(model, lambda name: "c")


def test_two_changes_to_one_tensor_are_both_kept(model):
    assert model.derive(changed={"a": "baked"}).derive(changed={"a": "cast"}).account.changed == {"a": "baked; cast"}
