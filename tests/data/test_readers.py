import tracemalloc

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler, TensorDataset

import edgepack
from edgepack import EdgepackError
from edgepack.data.augment import augment
from edgepack.formats.preprocessing import Preprocessing
from edgepack.models.inputs import read_inputs
from edgepack.models.model import Model
from edgepack.training.data import open_data
from tests.training import toys

PIXELS, LABELS = toys.pictures(40)
INPUTS = toys.as_inputs(PIXELS)


def opened(source, **steps):
    return open_data(source, Model(toys.network(), [toys.SHAPE], preprocessing=Preprocessing(**steps)))


def everything(samples):
    return next(samples.batches(len(samples)))


@pytest.mark.parametrize(
    "arrays",
    [
        {"x": PIXELS, "y": LABELS},
        {"x": PIXELS.transpose(0, 3, 1, 2), "y": LABELS.astype(np.uint8)[:, None]},
        {"x": INPUTS.double().numpy(), "y": LABELS.astype(float)},
        {"X": np.asfortranarray(PIXELS), "Y": np.eye(4)[LABELS], "names": np.array([{}])},
    ],
    ids=["plain", "channels first, column", "floats", "capitals, one-hot"],
)
def test_an_npz_as_people_save_it(arrays, tmp_path):
    np.savez_compressed(tmp_path / "d.npz", **arrays)
    x, y = everything(opened(tmp_path / "d.npz").whole)
    torch.testing.assert_close(x, INPUTS)
    assert y.tolist() == LABELS.tolist()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"photos": PIXELS}, "holds the arrays photos"),
        ({"x": PIXELS, "y_test": LABELS}, "holds the arrays x, y_test"),
        ({"x": PIXELS, "gt": LABELS}, "unknown name gt"),
        ({"x_train": PIXELS, "x_extra": PIXELS}, "unknown name x_extra"),
        ({"x": PIXELS, "x_train": PIXELS}, "two train parts"),
        ({"x": PIXELS, "y": LABELS[:5]}, "for all 40 examples"),
        ({"x": PIXELS, "y": LABELS + 1}, "runs from 1 to 4"),
        ({"x": PIXELS.astype(float), "y": LABELS}, "give pixels as uint8"),
        ({"x": PIXELS[:0]}, "one example or more"),
        ({"x": np.array([{}])}, "numeric arrays"),
    ],
)
def test_a_bad_npz_is_explained(arrays, message, tmp_path):
    np.savez(tmp_path / "d.npz", **arrays)
    with pytest.raises(EdgepackError, match=message):
        opened(tmp_path / "d.npz")


def test_a_tenth_is_held_out_of_data_with_no_test_part(tmp_path):
    data = opened(toys.write_folder(tmp_path, 40))
    assert len(data.test) == 4 and sorted([*data.train.indices, *data.test.indices]) == list(range(40))
    assert data.preprocessing.classes == toys.CLASSES


@pytest.mark.parametrize("name", ["test", "Val"])
def test_a_split_folder_with_litter_and_a_missing_class(name, tmp_path):
    toys.write_folder(tmp_path / "train", 12)
    toys.write_folder(tmp_path / name, 8, seed=1)
    for picture in (tmp_path / name / "across").iterdir():
        picture.unlink()
    (tmp_path / "train/.ipynb_checkpoints").mkdir()
    for litter in ("train/down/._0002.png", "train/down/Thumbs.db", "train/.ipynb_checkpoints/a.png"):
        (tmp_path / litter).write_text("no picture")
    data = opened(tmp_path)
    assert len(data.train) == 12
    for _ in range(2):  # The second time from the cache.
        x, y = everything(data.test)
        assert y.tolist() == [1, 1, 2, 2, 3, 3]
        torch.testing.assert_close(x, toys.as_inputs(toys.pictures(8, 1)[0][[1, 5, 2, 6, 3, 7]]))


def test_folders_are_matched_to_the_models_classes_by_name(tmp_path):
    toys.write_folder(tmp_path, 4)
    assert everything(opened(tmp_path, classes=("Flat", "down", "checks", "across")).whole)[1].tolist() == [
        3,
        2,
        1,
        0,
    ]
    with pytest.raises(EdgepackError, match="'across', which the model lacks"):
        opened(tmp_path, classes=("rows", "checks", "down", "flat"))


def test_a_class_called_train_is_no_split(tmp_path):
    data = opened(toys.write_folder(tmp_path, 8, names=("bus", "car", "ship", "train")))
    assert len(data.whole) == 8


def test_data_and_deployment_read_a_photograph_alike(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (30, 45, 3), np.uint8)
    (tmp_path / "photos").mkdir()
    Image.fromarray(pixels).save(tmp_path / "photos/a.PNG")
    np.savez(tmp_path / "a.npz", x=pixels[None])
    model = Model(
        toys.network(), [toys.SHAPE], preprocessing=Preprocessing(mean=(0.4,), std=(0.2,), resize=10)
    )
    (expected,) = read_inputs(model, [tmp_path / "photos/a.PNG"])
    for source in ("photos", "a.npz"):
        x, y = everything(open_data(tmp_path / source, model).train)
        assert y is None and np.array_equal(x.numpy(), expected)


def test_a_folder_is_not_held_in_memory(tmp_path):
    for number in range(300):
        Image.new("RGB", (4, 4)).save(tmp_path / f"{number}.png")
    model = Model(nn.Conv2d(3, 1, 1), [(1, 3, 96, 96)], preprocessing=toys.UNIT)
    tracemalloc.start()
    count = sum(len(x) for x, _ in open_data(tmp_path, model, trust=True).train.batches(2))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 300 and peak < 300 * 3 * 96 * 96 / 4


def test_bad_sources_are_explained(tmp_path):
    with pytest.raises(EdgepackError, match="holds no pictures"):
        opened(tmp_path)
    with pytest.raises(EdgepackError, match="does not exist"):
        opened(tmp_path / "nothing")
    (toys.write_folder(tmp_path, 8) / "flat/broken.jpg").write_text("no picture")
    with pytest.raises(EdgepackError, match=r"broken\.jpg"):
        everything(opened(tmp_path).whole)
    with pytest.raises(EdgepackError, match="takes floats of shape"):
        opened(TensorDataset(INPUTS[:, :1]))


class Stream(IterableDataset):
    def __iter__(self):
        return zip(INPUTS, LABELS, strict=True)


def test_datasets_loaders_and_streams():
    dataset = TensorDataset(INPUTS, torch.from_numpy(LABELS))
    for source in (dataset, DataLoader(dataset, 7, shuffle=True, drop_last=True), DataLoader(Stream(), 7)):
        x, y = everything(opened(source).whole)
        assert torch.equal(x, INPUTS) and y.tolist() == LABELS.tolist()
    subset = DataLoader(dataset, 2, sampler=SubsetRandomSampler([9, 3, 5]))
    assert torch.equal(everything(opened((dataset, subset)).test)[0], INPUTS[[3, 5, 9]])


def test_a_dataset_from_a_python_file(tmp_path, capsys):
    (tmp_path / "mine.py").write_text(
        "import torch\n"
        "def examples():\n"
        "    print('Files already downloaded')\n"
        "    return torch.utils.data.TensorDataset(torch.ones(12, 3, 8, 8), torch.arange(12) % 4)\n"
    )
    scores = edgepack.evaluate(toys.network(), f"{tmp_path}/mine.py:examples", shape=toys.SHAPE)
    assert (scores.examples, scores.top1) == (12, 0.25) and capsys.readouterr().out == ""
    with pytest.raises(EdgepackError, match="nothing"):
        opened(f"{tmp_path}/mine.py:nothing")


@pytest.mark.parametrize("flip", [False, True])
def test_augmentation_gives_every_shift_and_nothing_else(flip):
    torch.manual_seed(0)
    image = torch.randn(2, 8, 16)
    padded = np.pad(image.numpy(), ((0, 0), (1, 1), (2, 2)), "reflect")
    crops = [padded[:, y : y + 8, x : x + 16] for y in range(3) for x in range(5)]
    expected = {crop.tobytes() for crop in crops + [c[..., ::-1] for c in crops] * flip}
    assert {out.numpy().tobytes() for out in augment(image.expand(400, -1, -1, -1), flip)} == expected
