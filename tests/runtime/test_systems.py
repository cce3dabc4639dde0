"""The server for Frigate through a real socket, and the picamera2 example with a mock camera."""

import json
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import zmq

import edgepack
from benchmarks.frigate import DTYPES, LAYOUTS, as_configured, serving
from tests.runtime import cameras
from tests.runtime.test_answers import Fixed, model_of

pytestmark = pytest.mark.xdist_group("systems")
EXAMPLES = Path(__file__).parents[2] / "examples"
NAMES = ("red fox", "green\nfrog", "bläu")
RED, BLUE = (0.15, 0.1, 0.3, 0.25), (0.6, 0.7, 0.8, 0.85)
"""These are top, left, bottom and right, as shares of the picture."""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    steps = {"mean": 0, "std": 1, "classes": NAMES, "task": "yolov8"}
    out, spec = tmp_path_factory.mktemp("blobs"), f"{EXAMPLES / 'detector.py'}:Blobs"
    return edgepack.build(spec, "host", out, shape="1,3,160,160", preprocessing=steps, name="blobs").directory


@pytest.fixture
def path():
    """A socket's path has room for only about 100 bytes, which pytest's own folders may exceed."""
    with tempfile.TemporaryDirectory() as name:
        yield Path(name, "new", "socket")


@pytest.fixture(scope="module")
def client(folder):
    with tempfile.TemporaryDirectory() as name, serving(folder, f"ipc://{name}/socket") as (client, _):
        yield client


def scene(height=240, width=320):
    pixels = np.random.default_rng(0).integers(0, 40, (height, width, 3), np.uint8)
    for shares, colour in ((RED, (255, 0, 0)), (BLUE, (0, 0, 255))):
        top, left, bottom, right = np.rint(np.multiply(shares, (height, width) * 2)).astype(int)
        pixels[top:bottom, left:right] = colour
    return pixels


def assert_finds(rows, expected):
    found = rows[: len(expected)]
    assert (np.diff(rows[:, 1]) <= 0).all() and found[-1, 1] >= 0.4 and not rows[len(expected) :].any()
    assert {row[0]: row[2:].tolist() for row in found} == {
        number: pytest.approx(box, abs=0.02) for number, box in expected.items()
    }


def refused(folder, endpoint, *options):
    command = [sys.executable, folder / "edgepack_frigate.py", "--endpoint", endpoint, *options]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode and "Traceback" not in done.stderr
    return done.stderr


def test_every_layout_and_type_gives_the_same_rows(client):
    rows = client.detect(as_configured(scene()))
    assert_finds(rows, {0: RED, 2: BLUE})
    for layout, dtype in product(LAYOUTS, DTYPES):
        np.testing.assert_array_equal(client.detect(as_configured(scene(), layout, dtype)), rows)


def test_floats_of_only_0_and_1_are_of_the_kind_of_the_last_picture(client):
    ones = as_configured(scene() // 255, input_dtype="float_denorm")
    client.detect(as_configured(scene(), input_dtype="float"))
    assert_finds(client.detect(ones), {0: RED, 2: BLUE})
    client.detect(as_configured(scene(), input_dtype="float_denorm"))
    assert not client.detect(ones).any()


@pytest.mark.parametrize("pixels", ["bgr", "yuv"])
def test_frigates_other_pixel_formats_on_loopback(folder, pixels):
    sent = scene()[..., ::-1] if pixels == "bgr" else cameras.to_yuv(scene()).round().astype(np.uint8)
    with serving(folder, "tcp://127.0.0.1:*", "--pixels", pixels) as (client, _):
        assert_finds(client.detect(as_configured(sent)), {0: RED, 2: BLUE})


def test_the_handshake_always_succeeds_and_a_sent_model_is_dropped(folder, path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = str(tmp_path / "sent.onnx")
    with serving(folder, f"ipc://{path}") as (client, _):
        before = {each: each.read_bytes() for each in folder.glob("*.*")}
        reply = json.loads(client.ask({"model_request": True, "model_name": name}))
        assert reply == {"model_available": True, "model_loaded": True}
        reply = json.loads(client.ask({"model_data": True, "model_name": name}, bytes(1 << 20)))
        assert reply == {"model_saved": False, "model_loaded": False}
        assert_finds(client.detect(as_configured(scene())), {0: RED, 2: BLUE})
    assert not list(tmp_path.iterdir()) and before == {each: each.read_bytes() for each in folder.glob("*.*")}


def header(shape, dtype="uint8"):
    return {"shape": shape, "dtype": dtype}


def test_bad_requests_get_no_boxes_and_their_cause_is_logged_once(folder, path):
    small, nan = [1, 4, 4, 3], np.full(48, np.nan, np.float32).tobytes()
    requests = [
        *((text,) for text in (b"", b"\xff\xfe{", b"[" * 60_000, b" " * 70_000 + b"{}", b"9" * 5000)),
        *((value, bytes(48)) for value in ([], None, {}, header(small, "object"), header(small, ["uint8"]))),
        *(
            (header(shape), bytes(48))
            for shape in (None, [4, 4, 3], [2, 2, 4, 3], [1, -4, -4, 3], [1, 4.0, 4, 3])
        ),
        *(
            (header(small), *parts)
            for parts in ((), (bytes(47),), (bytes(48), bytes(48)), (bytes(20 << 20),))
        ),
        (header([1, 1 << 62, 1 << 62, 3]), b""),
        (header([1, 1, 9000, 3]), bytes(27_000)),
        *((header(small, "float32"), values) for values in (nan, nan, np.full(48, -1, np.float32).tobytes())),
    ]
    with serving(folder, f"ipc://{path}") as (client, process):
        for request in requests:
            assert client.ask(*request) == bytes(480)
        assert_finds(client.detect(as_configured(scene())), {0: RED, 2: BLUE})
        process.terminate()
        said = process.stderr.read()
    assert said.count("not pixels") == 1 and "its shape is [4, 4, 3]" in said and "Traceback" not in said


def test_a_client_that_leaves_or_announces_too_much_holds_up_no_other(client):
    endpoint = client.socket.getsockopt_string(zmq.LAST_ENDPOINT)
    with zmq.Context() as context, context.socket(zmq.REQ) as impatient:
        impatient.connect(endpoint)
        impatient.send_multipart([json.dumps(header([1, 240, 320, 3])).encode(), scene().tobytes()])
    with socket.socket(socket.AF_UNIX) as raw:
        raw.settimeout(30)
        raw.connect(endpoint.removeprefix("ipc://"))
        # In ZMTP 2.0: the greeting of a REQ socket with no identity, and then the length of a part.
        raw.sendall(b"\xff" + bytes(8) + b"\x7f\x01\x03\x00\x00" + b"\x02" + (1 << 30).to_bytes(8, "big"))
        while raw.recv(4096):
            pass
    assert_finds(client.detect(as_configured(scene())), {0: RED, 2: BLUE})


@pytest.mark.parametrize(
    "text", ["0  person\n7  Red_Fox\n9  red fox\n3  green frog\n", "\ufeff" + "?\r\n" * 7 + "red fox\r\n"]
)
def test_classes_take_the_numbers_of_their_names_in_frigates_map(folder, path, tmp_path, text):
    (tmp_path / "map.txt").write_text(text, "utf-8", newline="")
    with serving(folder, f"ipc://{path}", "--labelmap", tmp_path / "map.txt") as (client, _):
        assert_finds(client.detect(as_configured(scene())), {7: RED})


def test_the_printed_map_has_a_line_for_each_class(folder, path):
    command = [sys.executable, folder / "edgepack_frigate.py", f"--endpoint=ipc://{path}", "--print-labelmap"]
    assert subprocess.check_output(command, timeout=60).decode() == "0 red fox\n1 green frog\n2 bläu\n"


@pytest.mark.parametrize(
    ("text", "fault"),
    [(None, "cannot read the label map"), ("0 cat\n", "names no class"), ("0 cat\nred fox\n", "line 2")],
)
def test_an_unusable_map_is_refused(folder, path, tmp_path, text, fault):
    if text:
        (tmp_path / "map.txt").write_text(text)
    assert fault in refused(folder, f"ipc://{path}", "--labelmap", tmp_path / "map.txt")


def test_a_classifier_is_refused(path, tmp_path):
    edgepack.build(model_of(Fixed(np.ones(3)), classes=NAMES), "host", tmp_path, check=False)
    assert "build a detector" in refused(tmp_path, f"ipc://{path}") and not path.exists()


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_dead_servers_socket_is_replaced_and_a_stop_is_clean(folder, path, stop):
    path.parent.mkdir()
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(str(path))
    with serving(folder, f"ipc://{path}") as (client, process):
        assert "another server is listening" in refused(folder, f"ipc://{path}")
        assert_finds(client.detect(as_configured(scene())), {0: RED, 2: BLUE})
        process.send_signal(stop)
        assert process.wait(60) == 0 and not path.exists() and not process.stderr.read()


def test_a_file_in_the_sockets_place_is_left_alone(folder, path):
    path.parent.mkdir()
    path.write_text("mine")
    assert "is no socket" in refused(folder, f"ipc://{path}") and path.read_text() == "mine"
    assert "give another --endpoint" in refused(folder, str(path))


class Picamera2:
    """This has the defaults, byte orders and checks of picamera2 0.3.38. Ctrl-C ends its third frame."""

    ORDERS = (("XBGR8888", "rgbx"), ("XRGB8888", "bgrx"), ("BGR888", "rgb"), ("RGB888", "bgr"))

    def __init__(self):
        self.config, self.preview, self.overlays, self.is_open = None, None, [], True

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.is_open = False

    def create_preview_configuration(self, main=None):
        return {"main": {"format": "XBGR8888", "size": (640, 480)} | (main or {})}

    def configure(self, config):
        self.config = config["main"]

    def start(self, config=None, show_preview=False):
        self.preview = show_preview

    def capture_array(self, name="main"):
        assert self.preview is not None, "it would wait for ever"
        if len(self.overlays) == 2:
            raise KeyboardInterrupt
        width, height = self.config["size"]
        frame = cameras.frame(scene(height, width), dict(self.ORDERS)[self.config["format"]])
        return np.frombuffer(frame, np.uint8).reshape(height, width, -1)

    def set_overlay(self, overlay):
        assert self.preview and overlay.ndim == 3 and overlay.shape[2] == 4 and overlay.dtype == np.uint8
        self.overlays.append(overlay)


def test_the_picamera2_example_draws_boxes_around_what_it_sees(folder, monkeypatch):
    camera, wrapper = Picamera2(), SimpleNamespace(**runpy.run_path(str(folder / "edgepack_model.py")))
    monkeypatch.setitem(sys.modules, "picamera2", SimpleNamespace(Picamera2=lambda: camera))
    monkeypatch.setitem(sys.modules, "edgepack_model", wrapper)
    example = runpy.run_path(str(EXAMPLES / "picamera2_boxes.py"))
    assert len(camera.overlays) == 2 and not camera.is_open
    drawn = np.argwhere(camera.overlays[1][..., 3]) / (480, 640)
    for box, points in ((RED, drawn[drawn[:, 0] < 0.5]), (BLUE, drawn[drawn[:, 0] > 0.5])):
        assert [*points.min(0), *points.max(0)] == pytest.approx(box, abs=0.02)
    red = min(example["answer"]["boxes"], key=lambda found: found["box"][1])
    assert red["label"] == NAMES[0]
    posed = example["overlay"]([red | {"keypoints": [[400, 100, 0.9], [500, 100, 0.1]]}], 640, 480)
    assert posed[100, 400, 3] and not posed[100, 500, 3]
