import hashlib
import json

import weightsmith as ws


def describe(tensor):
    digest = hashlib.sha256(tensor.tobytes()).hexdigest()
    return {"dtype": str(tensor.dtype), "shape": list(tensor.shape), "sha256": digest}


def test_every_file_matches_its_expected_contents_and_is_sound(shared):
    expected = json.loads((shared / "files/expected.json").read_text(encoding="utf-8"))
    assert expected
    for name, tensors in expected.items():
        with ws.open(shared / "files" / name, unwrap=False) as model:
            assert {key: describe(tensor) for key, tensor in model.items()} == tensors, name
            assert all(finding.severity == "note" for finding in model.origin.findings), name
