"""Show a Pi camera's preview with a detector's boxes on it, and a pose model's keypoints. Ctrl-C ends it.

PYTHONPATH=BUNDLE python3 picamera2_boxes.py
"""

from contextlib import suppress

import numpy as np
from edgepack_model import Model
from picamera2 import Picamera2
from PIL import Image, ImageDraw

GREEN = (0, 255, 0, 255)


def overlay(boxes: list, width: int, height: int) -> np.ndarray:
    """Return RGBA pixels that are clear but for the boxes."""
    image = Image.new("RGBA", (width, height))
    draw = ImageDraw.Draw(image)
    for found in boxes:
        left, top, _, _ = found["box"]
        draw.rectangle(found["box"], outline=GREEN, width=2)
        text = f"{found['label'] or found['index']} {found['score']:.0%}"
        # An older Pillow's own font has only Latin-1.
        draw.text((left + 4, top + 3), text.encode("latin-1", "replace").decode("latin-1"), GREEN)
        for x, y, score in found.get("keypoints", ()):
            if score >= 0.25:
                draw.ellipse((x - 3, y - 3, x + 3, y + 3), GREEN)
    return np.array(image)


with Model() as model, Picamera2() as camera, suppress(KeyboardInterrupt):
    # In memory, libcamera's XBGR8888 is red, green, blue and a spare byte.
    camera.configure(camera.create_preview_configuration({"format": "XBGR8888", "size": (640, 480)}))
    camera.start(show_preview=True)
    while True:
        frame = camera.capture_array()
        answer = model.answer(frame, "rgbx")
        if "boxes" not in answer:
            raise SystemExit("the model gives no boxes; build a detector")
        camera.set_overlay(overlay(answer["boxes"], frame.shape[1], frame.shape[0]))
