import itertools

import pytest

import weightsmith as ws


@pytest.fixture
def read(tmp_path):
    """Open these bytes as a file whose name says nothing."""
    numbers = itertools.count()

    def opened(content, **options):
        path = tmp_path / f"file{next(numbers)}"
        path.write_bytes(content)
        return ws.open(path, **options)

    return opened
