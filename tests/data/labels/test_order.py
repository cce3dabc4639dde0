import pytest
import torch
from torch import nn

import edgepack
from edgepack import EdgepackError
from tests.data.labels import scenes
from tests.data.labels.scenes import FITTED, NAMES, OBJECTS, picture, write


class Finder(nn.Module):
    """A YOLOv8 head that knows where the two objects lie, and scores each class by its colour there."""

    def __init__(self):
        super().__init__()
        corners = torch.tensor(FITTED * 42).T
        self.register_buffer("boxes", torch.cat([(corners[:2] + corners[2:]) / 2, corners[2:] - corners[:2]]))

    def forward(self, x):
        scores = torch.cat([x[:, :, 24, 16:17], x[:, :, 38, 46:47]] * 42, 2)
        return torch.cat([self.boxes + 0 * scores[:, :1], scores], 1)


def painter():
    """It takes a pixel for the class of its colour, or for the background if it is dark."""
    module = nn.Conv2d(3, 4, 1)
    module.weight.data, module.bias.data = torch.eye(4)[:, 1:, None, None], torch.tensor([0.5, 0, 0, 0])
    return module


@pytest.mark.parametrize("kind", ["boxes", "masks"])
def test_a_model_without_names_refuses_labels_in_another_order(kind, tmp_path):
    module, listed = (Finder(), NAMES) if kind == "boxes" else (painter(), ("background", *NAMES))

    def label(objects, names):
        write(tmp_path / "classes.txt", "\n".join(names))
        for number in range(12):
            picture(tmp_path / f"images/{number}.png")
            if kind == "boxes":
                write(tmp_path / f"labels/{number}.txt", scenes.rows(objects))
            else:
                write(tmp_path / f"masks/{number}.png", scenes.class_map(objects))

    def score(names=None):
        scores = edgepack.evaluate(scenes.model_of(module, names), tmp_path)
        return scores.map if kind == "boxes" else scores.miou

    label(OBJECTS, NAMES)
    right = score()
    assert right > 0.9
    label([(2 - number, *box) for number, *box in OBJECTS], NAMES[::-1])
    with pytest.raises(EdgepackError, match=r"another order.*--classes"):
        score()
    assert score(listed) == right
