import numpy as np
import pytest
from PIL import Image
from torch import nn

import edgepack
from edgepack import EdgepackError
from edgepack.models.model import Model
from edgepack.training.data import open_data
from tests.training import toys


def cut_short(*paths, length=99):
    for path in paths:
        path.write_bytes(path.read_bytes()[:length])


@pytest.mark.parametrize("trust_data", [False, True])
@pytest.mark.parametrize("faulty", [("train",), ("train", "test")])
def test_work_that_only_calibrates_names_every_corrupt_picture(faulty, trust_data, tmp_path):
    for part in ("train", "test"):
        toys.write_folder(tmp_path / part, 12)
    cut_short(*(path for part in faulty for path in (tmp_path / part / "flat").iterdir()))
    with pytest.raises(
        EdgepackError, match=rf"(?s)^{3 * len(faulty)} picture.*train/flat/0003.*train/flat/0011"
    ):
        edgepack.compress(toys.trained(), method="int8", data=tmp_path, trust_data=trust_data)


@pytest.mark.parametrize("shortest", [4, 99], ids=["no header", "truncated"])
def test_every_corrupt_picture_of_an_upscaler_is_named(shortest, tmp_path):
    paths = [tmp_path / part / f"{number}.bmp" for part in ("train", "test") for number in range(3)]
    for path in paths:
        path.parent.mkdir(exist_ok=True)
        Image.fromarray(np.zeros((16, 16, 3), np.uint8)).save(path)
    cut_short(paths[0], length=shortest)
    cut_short(paths[1], paths[4])
    with pytest.raises(EdgepackError, match=r"^3 picture"):
        open_data(tmp_path, Model(nn.Upsample(scale_factor=2), [toys.SHAPE]))
