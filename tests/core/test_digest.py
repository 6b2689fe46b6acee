import hashlib
import itertools
import random

import pytest

from weightsmith.core import digest


@pytest.mark.parametrize("seed", range(20))
def test_chunks_in_any_order_hash_as_the_whole_and_only_once_written(seed, monkeypatch):
    monkeypatch.setattr(digest, "_STRETCH", 64)
    rng = random.Random(seed)
    data, file, read = rng.randbytes(1000), bytearray(1000), []
    cuts = [10, *sorted(rng.sample(range(11, 1000), 30)), 1000]
    spans = sorted(itertools.pairwise(cuts), key=lambda span: span[0] + rng.uniform(0, 20 * seed))

    def read_back(offset, count):
        read.append(count)
        return bytes(file[offset : offset + count])

    following = digest.Digest(10, read_back)
    for start, stop in spans:
        file[start:stop] = data[start:stop]
        following.note(start, stop)
        following.catch_up()
    assert sum(read) > 990 - 64
    assert following.finish(1000) == hashlib.sha256(data[10:]).hexdigest() and sum(read) == 990
