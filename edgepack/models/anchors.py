"""Convert an SSD's anchors and variances from the user's conventions to those of the runtime."""

import numpy as np

from edgepack.formats.preprocessing import Preprocessing
from edgepack.util.errors import EdgepackError

_USUAL_VARIANCES = (0.1, 0.2)
_ENOUGH_TO_TELL = 32
_CHOICES = """The usual ones are:
  centres and sizes, as in most PyTorch SSDs   --anchor-format cxcywh --offsets xywh
  corners, as in torchvision and Caffe         --anchor-format xyxy --offsets xywh
  TensorFlow Lite's centres and sizes          --anchor-format cycxhw --offsets yxhw
  TensorFlow's corners                         --anchor-format yxyx --offsets yxhw"""


def centred_anchors(steps: Preprocessing) -> np.ndarray:
    """Return the anchors as `[count, 4]`: the centre and then the size, with x first."""
    assert steps.anchors
    layout, rows = steps.anchors.format or steps.anchor_format, steps.anchors.rows.astype(float)
    if not layout or not steps.offsets:
        options = {"--anchor-format": layout, "--offsets": steps.offsets}
        missing = [option for option, value in options.items() if not value]
        raise EdgepackError(
            f"anchors do not show whether x or y comes first, and a wrong guess gives wrong boxes; "
            f"give {' and '.join(missing)}. {_CHOICES}"
        )
    if layout in ("cycxhw", "yxyx"):
        rows = rows[:, [1, 0, 3, 2]]
    first, second = rows[:, :2], rows[:, 2:]
    if layout in ("xyxy", "yxyx"):
        rows = np.hstack([(first + second) / 2, second - first])
    elif len(rows) >= _ENOUGH_TO_TELL and (first < second).all():
        raise EdgepackError(
            f"every anchor ends further on than it starts, as corners do, and they are said to be {layout}; "
            "give --anchor-format xyxy or yxyx"
        )
    if not (has_size := (rows[:, 2:] > 0).all(1)).all():
        raise EdgepackError(
            f"as {layout}, anchor {has_size.argmin() + 1} has no width or no height; "
            f"correct it, or --anchor-format. {_CHOICES}"
        )
    return rows


def variances_of(steps: Preprocessing) -> tuple[float, ...]:
    """Return the four variances, one for each offset, with x first."""
    given = np.array(steps.variances or _USUAL_VARIANCES)
    if len(given) not in (2, 4) or given.min() < 1 < given.max():
        raise EdgepackError(
            f"--variances has {','.join(f'{each:g}' for each in given)}; give two or four variances, "
            "such as 0.1,0.2, or as many scales, such as 10,10,5,5"
        )
    each = np.minimum(given, 1 / given).repeat(4 // len(given))
    return tuple(each[[1, 0, 3, 2] if steps.offsets == "yxhw" else [0, 1, 2, 3]].tolist())
