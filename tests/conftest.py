import os
from pathlib import Path

import pytest

from edgepack.util.files import cache_dir

# Tests run side by side, one a core; set before torch is imported, here and in child processes.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session")
def shared_data():
    """Other people's checkpoints, images and board dumps, which the repository does not hold."""
    path = Path(os.environ.get("EDGEPACK_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not path.is_dir():
        pytest.skip("needs the third-party test data; set EDGEPACK_TEST_DATA to its folder")
    return path


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    """But for a QEMU that was fetched."""
    (tmp_path / "qemu").symlink_to(cache_dir("qemu"))
    monkeypatch.setenv("EDGEPACK_CACHE", str(tmp_path))


@pytest.fixture(autouse=True)
def seeded_torch():
    import torch

    torch.manual_seed(0)
