"""Serve a detector that edgepack built to Frigate, as its `zmq` detector.

It needs NumPy, pyzmq, and the wrapper and the library beside it. It serves that one model, whichever Frigate
names, and never stores or runs a file that a client sends.
"""

from __future__ import annotations

import argparse
import json
import logging
import os
import signal
import socket
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from edgepack_model import LIBRARY, Model

try:
    import zmq
except ImportError:
    sys.exit("the server needs pyzmq; run `sudo apt install python3-zmq` or `pip install pyzmq`")

ENDPOINT = "ipc:///tmp/cache/zmq_detector"
MAX_BYTES = 256 << 20
"""ZeroMQ hangs up on a part of a request that is larger than this, before it can fill the memory."""

_ROWS, _MOST_BOXES = 20, 100
_NOTHING = bytes(_ROWS * 6 * 4)
_MAX_HEADER_BYTES = 1 << 16
_LAYOUTS = ("nhwc", "nchw", "hwnc", "hwcn")
_WAKE_MS = 250  # A signal that another thread takes does not end the wait for a request.
_MOST_REMEMBERED = 100
_log = logging.getLogger("edgepack")


def _key(name: str) -> str:
    return " ".join(name.replace("_", " ").casefold().split())


def read_labelmap(path: str) -> dict[str, int]:
    """Return the first number of each name in a label map. Frigate's have a name or `NUMBER NAME` a line."""
    try:
        lines = Path(path).read_text("utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise ValueError(
            f"cannot read the label map {path}: {error}; give Frigate's, as UTF-8 text"
        ) from None
    is_numbered, numbers = bool(lines) and lines[0].partition(" ")[0].isdecimal(), {}
    for place, line in enumerate(lines):
        number, _, name = line.partition(" ") if is_numbered else (str(place), "", line)
        if line.strip() and not (number.isdecimal() and len(number) < 8 and name.strip()):
            raise ValueError(f"{path}, line {place + 1}, is {line[:60]!r}; give a number, a space and a name")
        if name.strip() and _key(name) not in numbers:
            numbers[_key(name)] = int(number)
    return numbers


def renumbering(labels: Sequence[str], path: str) -> dict[int, int]:
    """Map the model's class numbers to those that their names have in a label map."""
    theirs = read_labelmap(path)
    numbers = {index: theirs[_key(name)] for index, name in enumerate(labels) if _key(name) in theirs}
    if not numbers:
        raise ValueError(f"{path} names no class of the model; --print-labelmap lists those")
    lacking = [name for index, name in enumerate(labels) if index not in numbers]
    if lacking:
        _log.warning("%s lacks these classes, so they are left out: %s", path, ", ".join(map(repr, lacking)))
    return numbers


def _tensor(header: dict[str, Any], parts: Sequence[Any]) -> np.ndarray:
    """Return a request's picture as `[height, width, 3]`, in place, whichever layout Frigate is set to."""
    shape, dtype = header.get("shape"), header.get("dtype")
    if dtype not in ("uint8", "float32"):
        raise ValueError(f"its dtype is {dtype!r:.40}; send uint8 or float32")
    is_shape = isinstance(shape, list) and len(shape) == 4 and all(type(n) is int and n > 0 for n in shape)
    sizes: list[int] = shape if is_shape else [0] * 4  # type: ignore[assignment]
    fitting = [each for each in _LAYOUTS if (sizes[each.index("n")], sizes[each.index("c")]) == (1, 3)]
    if not fitting:
        raise ValueError(f"its shape is {shape!r:.60}; send one picture of 3 channels, as [1, 320, 320, 3]")
    wanted = sizes[0] * sizes[1] * sizes[2] * sizes[3] * np.dtype(dtype).itemsize
    if [len(part) for part in parts] != [wanted]:
        raise ValueError(f"its header is not followed by one part of {wanted!s:.20} bytes, as its shape says")
    return np.frombuffer(parts[0], dtype).reshape(sizes).transpose([fitting[0].index(x) for x in "nhwc"])[0]


class Detector:
    """This turns each request into its reply."""

    def __init__(self, model: Model, pixels: str, min_score: float, numbers: dict[int, int] | None) -> None:
        self._model, self._pixels, self._min_score, self._numbers = model, pixels, min_score, numbers
        self._white = 255
        """This is the greatest value of a float: 1 for Frigate's `float`, and 255 for `float_denorm`."""
        self._told: set[str] = set()

    def reply(self, request: Sequence[Any]) -> bytes:
        """Return the reply to a request's parts. To one that makes no sense, it is that nothing was found."""
        try:
            header = json.loads(bytes(request[0])) if len(request[0]) <= _MAX_HEADER_BYTES else None
            if not isinstance(header, dict):
                raise ValueError("its header is no JSON object of at most 64 KiB")
            if header.get(
                "model_request"
            ):  # After any other answer, Frigate detects nothing until restarted.
                self._tell(f"A client asks for {header.get('model_name')!r:.80}, and gets the built model.")
                return json.dumps({"model_available": True, "model_loaded": True}).encode()
            if header.get("model_data"):
                self._tell("A client sent a model, which is dropped: only the built model is served.")
                return json.dumps({"model_saved": False, "model_loaded": False}).encode()
            return self.rows(self._as_bytes(_tensor(header, request[1:])))
        except (ValueError, RecursionError, MemoryError) as error:
            self._tell(f"A request gets no boxes: {str(error) or 'there is too little memory'}")
            return _NOTHING

    def _tell(self, text: str) -> None:
        """Log each message once, since a wrong setting spoils every frame in the same way."""
        if text not in self._told:
            self._told = {text, *self._told} if len(self._told) < _MOST_REMEMBERED else {text}
            _log.info("%s", text)

    def _as_bytes(self, picture: np.ndarray) -> np.ndarray:
        """Return pixels from 0 to 255, with each one's channels side by side."""
        if picture.dtype != np.uint8:
            greatest = picture.max()
            if not 0 <= picture.min() <= greatest <= 255:
                raise ValueError("its values are not pixels; send them from 0 to 1, or from 0 to 255")
            # A picture of only 0 and 1 could be either kind, so it is taken for the kind of the last one.
            if greatest > 1:
                self._white = 255
            elif self._white != 1 and (picture % 1).any():
                self._white = 1
            # The factor is a little large, so that cutting off the fraction gives back each level exactly.
            factor, levels = np.float32(255.001 / self._white), np.empty_like(picture, np.uint8)
            picture = np.multiply(picture, factor, out=levels, casting="unsafe")
        if picture.flags.c_contiguous:
            return picture
        return np.stack([picture[..., channel] for channel in range(3)], 2)  # Far quicker than a plain copy.

    def rows(self, pixels: np.ndarray) -> bytes:
        """Return a row for each of the best boxes: class, score, top, left, bottom and right, from 0 to 1."""
        (height, width, _), form = pixels.shape, self._pixels
        if form == "yuv":  # Frigate repeats each U and V for two pixels.
            if width % 2:
                raise ValueError(f"its width is {width}, and YUV needs an even one")
            pixels, form = np.dstack([pixels[..., 0], pixels[:, ::2, 1:].reshape(height, width)]), "yuyv"
        top = _ROWS if self._numbers is None else _MOST_BOXES
        answer, rows = self._model.answer(pixels, form, top=top, min_score=self._min_score), []
        if "boxes" not in answer:
            raise ValueError("the model gives no boxes; build a detector")
        for found in answer["boxes"]:
            number = found["index"] if self._numbers is None else self._numbers.get(found["index"])
            left, top, right, bottom = found["box"]
            if number is not None:
                rows.append(
                    [number, found["score"], top / height, left / width, bottom / height, right / width]
                )
        return np.array(rows[:_ROWS], np.float32).tobytes().ljust(len(_NOTHING), b"\0")


def _make_way(path: Path) -> None:
    """Raise unless the path is free or a dead server's socket, since ZeroMQ deletes whatever is there."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if os.path.lexists(path) and not path.is_socket():
        raise OSError(f"{path} exists, and is no socket")
    with socket.socket(socket.AF_UNIX) as probe, suppress(FileNotFoundError, ConnectionRefusedError):
        probe.settimeout(1)
        probe.connect(str(path))
        raise OSError("another server is listening there")


@contextmanager
def listening(endpoint: str) -> Iterator[zmq.Socket]:
    """Bind a socket for the block, and remove its file afterwards."""
    is_file = endpoint.startswith("ipc://") and not endpoint.startswith(("ipc://@", "ipc://*"))
    path = Path(endpoint[len("ipc://") :]) if is_file else None
    with zmq.Context() as context, context.socket(zmq.REP) as server:
        server.maxmsgsize, server.linger, server.rcvtimeo = MAX_BYTES, 0, _WAKE_MS
        try:
            if path:
                _make_way(path)
            server.bind(endpoint)
        except (OSError, zmq.ZMQError) as error:
            raise ValueError(
                f"cannot listen on {endpoint}: {error}; give another --endpoint, as ipc:///PATH or "
                "tcp://127.0.0.1:PORT"
            ) from None
        try:
            yield server
        finally:
            if path:
                path.unlink(missing_ok=True)


def serve(detector: Detector, endpoint: str) -> None:
    """Answer requests until SIGINT or SIGTERM."""
    stops: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: stops.append(number))
    with listening(endpoint) as server:
        _log.info("Listening on %s", server.getsockopt_string(zmq.LAST_ENDPOINT))
        while not stops:
            with suppress(zmq.Again):
                server.send(detector.reply([part.buffer for part in server.recv_multipart(copy=False)]))


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--endpoint", default=ENDPOINT, help="where to listen, by default %(default)s; TCP has no password")
    add("--labelmap", metavar="FILE", help="number the classes by their names in this label map of Frigate's")
    add("--print-labelmap", action="store_true", help="print the model's own label map, and exit")
    add("--pixels", choices=("rgb", "bgr", "yuv"), default="rgb", help="Frigate's input_pixel_format")
    add("--min-score", metavar="X", type=float, default=0.4, help="by default Frigate's own, %(default)s")
    add("--threads", metavar="N", type=int, default=0, help="by default one for each core")
    add("--library", metavar="FILE", default=LIBRARY, help="by default the one beside this file")
    options = parser.parse_args()
    if not 0 <= options.min_score <= 1:
        parser.error(f"--min-score is {options.min_score}; give a number from 0 to 1")
    return options


def _run(options: argparse.Namespace, model: Model) -> None:
    if (options.labelmap or options.print_labelmap) and not model.labels:
        raise ValueError("the model's classes have no names; build it with --classes")
    if options.print_labelmap:
        lines = (f"{index} {' '.join(name.split())}\n" for index, name in enumerate(model.labels))
        sys.stdout.buffer.write("".join(lines).encode())
        return
    numbers = renumbering(model.labels, options.labelmap) if options.labelmap else None
    detector = Detector(model, options.pixels, options.min_score, numbers)
    detector.rows(np.zeros((320, 320, 3), np.uint8))  # Frigate would not wait for a cold start.
    if numbers is None:
        _log.info("Classes keep the model's numbers, so Frigate needs the map that --print-labelmap gives.")
    serve(detector, options.endpoint)


def main() -> None:
    options = _options()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    try:
        with Model(options.threads, options.library) as model:
            _run(options, model)
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
