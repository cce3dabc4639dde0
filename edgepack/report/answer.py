"""Put a frame's answer in words, and into the marks that the report draws on the picture."""

import colorsys
from typing import NamedTuple

from edgepack.formats.record import Found, Frame, RunRecord
from edgepack.util.formatting import abridged, number, printable

_GOLDEN = 0.618
_MOST_LISTED = 10
_SHOWN_SCORE = 0.25
"""A keypoint is drawn if it has this score. MoveNet gives less than a half to many that it places well."""
_BODY = 17
_LIMBS = (
    *((3, 1), (1, 0), (0, 2), (2, 4)),  # From ear to ear.
    *((9, 7), (7, 5), (5, 6), (6, 8), (8, 10)),  # From wrist to wrist.
    *((15, 13), (13, 11), (11, 12), (12, 14), (14, 16)),  # From ankle to ankle.
    *((5, 11), (6, 12)),
)
"""These pairs of COCO's 17 keypoints are joined."""


def colour_of(index: int) -> tuple[int, int, int]:
    """Return a class's RGB colour, dark enough for white text and far from its neighbours' colours."""
    red, green, blue = (
        round(255 * part) for part in colorsys.hsv_to_rgb((0.57 + index * _GOLDEN) % 1, 0.9, 0.7)
    )
    return red, green, blue


def caption(found: Found) -> str:
    return f"{printable(found.name)} {found.score:.1%}"


def whole_frame(record: RunRecord, frame: Frame) -> str:
    text = (
        f"{number(frame.latency_ms)} ms {record.timing} from {frame.width}x{frame.height} pixels, with "
        f"{number(frame.preprocessing_ms)} ms to preprocess and {number(frame.answer_ms)} ms to answer"
    )
    if not record.sifts:
        return text
    change = frame.latency_ms / record.latency_ms - 1
    return (
        f"{text}. That is {change:+.0%} against Latency, and skips what cannot become a box in this picture"
    )


def answer_facts(frame: Frame) -> dict[str, str]:
    """Return the row that lists a frame's boxes or map. A classifier's is in the record's predictions."""
    listed = [
        caption(found) + (" at ({:.0f}, {:.0f}) to ({:.0f}, {:.0f})".format(*found.box) if found.box else "")
        for found in frame.found
    ]
    heading = {"detect": "Boxes", "segment": "Class map"}.get(frame.task or "")
    return {heading: "; ".join(abridged(listed, _MOST_LISTED)) or "none"} if heading else {}


class Mark(NamedTuple):
    text: str
    colour: str
    place: str
    """This CSS places a box on the picture."""
    dots: str
    limbs: str
    """These are SVG paths in the frame's pixels."""


def _pose_paths(found: Found) -> tuple[str, str]:
    """Return the paths of the keypoints that show, and of the limbs between them."""
    shown = {
        k: f"{x:.1f} {y:.1f}" for k, (x, y, score) in enumerate(found.keypoints) if score >= _SHOWN_SCORE
    }
    limbs = _LIMBS if len(found.keypoints) == _BODY else ()
    return (
        "".join(f"M{point}h0" for point in shown.values()),
        "".join(f"M{shown[a]}L{shown[b]}" for a, b in limbs if a in shown and b in shown),
    )


def marks(frame: Frame) -> list[Mark]:
    def place(left: float, top: float, right: float, bottom: float) -> str:
        sides = {"left": left / frame.width, "width": (right - left) / frame.width}
        sides |= {"top": top / frame.height, "height": (bottom - top) / frame.height}
        return ";".join(f"{name}:{share:.2%}" for name, share in sides.items())

    return [
        Mark(
            caption(found),
            f"#{bytes(colour_of(found.index)).hex()}",
            place(*found.box) if found.box else "",
            *_pose_paths(found),
        )
        for found in frame.found
    ]
