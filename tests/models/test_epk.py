import copy
import hashlib
import json
import random
import subprocess
import sys
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import edgepack
from edgepack import EdgepackError
from edgepack.formats.preprocessing import Preprocessing
from edgepack.models import epk
from edgepack.models.model import Model
from edgepack.models.sources import open_model
from tests.models import networks
from tests.models.networks import SHAPE, assert_same, randomised

FIXTURE = Path(__file__).parent / "data" / "version1.epk"
"""Written by release 0.1.0, with the original module's input and outputs beside it. Never regenerate it."""


def manifest_and_payload(content):
    size = epk.HEADER.unpack_from(content)[2]
    body = content[epk.HEADER.size :]
    return json.loads(zlib.decompress(body[:size])), body[size:]


def sealed(manifest, payload):
    """A file with a right checksum, whatever it holds."""
    packed = manifest if isinstance(manifest, bytes) else zlib.compress(json.dumps(manifest).encode())
    digest = hashlib.sha256(packed + payload).digest()
    return epk.HEADER.pack(epk.MAGIC, 1, len(packed), len(payload), digest) + packed + payload


def load_bytes(content, tmp_path):
    (tmp_path / "m.epk").write_bytes(content)
    return edgepack.load(tmp_path / "m.epk")


def test_a_version_1_file_gives_the_outputs_that_it_always_gave():
    model, reference = open_model(FIXTURE), np.load(FIXTURE.with_suffix(".npz"))
    x, *expected = (torch.from_numpy(reference[name]) for name in reference.files)
    assert_same(model.module(x), expected)
    assert (model.name, model.preprocessing.classes) == ("fixture", ("a", "b", "c"))


def test_compressed_layers_reload_exactly_and_can_be_trained_and_saved_again(tmp_path):
    module, x = randomised(networks.compressed()), torch.randn(4, *SHAPE[1:])
    edgepack.save(module, tmp_path / "a.epk", x[:1])
    loaded = edgepack.load(tmp_path / "a.epk")
    assert [type(layer) for layer in loaded] == [type(m) for m in module if not isinstance(m, nn.Flatten)]
    assert loaded[1].basis is loaded[2].basis
    assert torch.equal(loaded(x), module(x))

    loaded.train()(x).square().mean().backward()
    assert all(parameter.grad.any() for name, parameter in loaded.named_parameters() if name != "2.bias")
    torch.optim.SGD(loaded.parameters(), lr=0.01).step()
    edgepack.save(loaded, tmp_path / "b.epk")
    assert not torch.equal(loaded.eval()(x), module(x))
    assert torch.equal(edgepack.load(tmp_path / "b.epk")(x), loaded(x))


def test_bits_stay_packed_and_the_same_model_gives_the_same_bytes(tmp_path):
    layer = edgepack.nn.BinaryConv2d(128, 128, 3)
    for name in ("a.epk", "b.epk"):
        edgepack.save(layer, tmp_path / name, torch.zeros(1, 128, 3, 3))
    assert (tmp_path / "a.epk").stat().st_size < 128 * 128 * 9 / 8 + 128 * 4 + 1000
    assert (tmp_path / "a.epk").read_bytes() == (tmp_path / "b.epk").read_bytes()


def test_what_is_known_about_a_model_survives_python_and_the_file(tmp_path):
    original = Model(networks.residual(), [SHAPE], '$(x) "<b>', True, Preprocessing(mean=(0.5,), resize=9))
    edgepack.save(original, tmp_path / "a.epk")
    module = copy.deepcopy(edgepack.load(tmp_path / "a.epk"))
    assert replace(open_model(module), module=original.module) == original
    nn.init.normal_(module.fc.weight)
    assert not open_model(module).random_weights


@pytest.mark.parametrize(
    "name", ["forward", "", "a..b", "0", "training.eval", "=1 $(x)", "blocks.0.bn.inner"]
)
def test_any_layer_name_loads(name, tmp_path):
    model = Model(randomised(networks.residual()), [SHAPE])
    model.graph.nodes[0] = replace(model.graph.nodes[0], layer=name)
    epk.write(model, model.graph, tmp_path / "m.epk")
    x = torch.randn(SHAPE)
    assert_same(edgepack.load(tmp_path / "m.epk")(x), model.module(x))


def test_a_tensor_can_be_stored_as_coded_streams(tmp_path, monkeypatch):
    model = Model(nn.Sequential(nn.Linear(3, 2, bias=False)), [(1, 3)])
    streams = [torch.tensor([[0, 1, 1], [1, 0, 0]], dtype=torch.uint8), torch.tensor([0.5, -2.0])]
    epk.write(model, model.graph, tmp_path / "m.epk", {"0.weight": epk.Coded("table", streams)})
    with pytest.raises(EdgepackError, match="'table', which needs a newer edgepack"):
        edgepack.load(tmp_path / "m.epk")
    monkeypatch.setitem(epk.DECODERS, "table", lambda streams, shape: streams[1][streams[0].long()])
    assert edgepack.load(tmp_path / "m.epk")[0].weight.tolist() == [[0.5, -2, -2], [-2, 0.5, 0.5]]


def test_a_failed_save_keeps_the_old_file(tmp_path):
    path = tmp_path / "m.epk"
    path.write_bytes(b"old")
    with pytest.raises(EdgepackError, match="cumsum"):
        edgepack.save(networks.Net(lambda _, x: x.cumsum(0)), path, torch.zeros(3))
    with pytest.raises(EdgepackError, match="example_input"):
        edgepack.save(nn.ReLU(), path)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == b"old"


def test_every_truncation_and_altered_byte_is_refused(tmp_path):
    content = FIXTURE.read_bytes()
    for place in [*range(epk.HEADER.size + 2), *random.Random(0).sample(range(len(content)), 50)]:
        altered = bytearray(content)
        altered[place] ^= 0x10
        for damaged in (content[:place], altered, content + content[: place + 1]):
            with pytest.raises(EdgepackError, match=r"m\.epk (is damaged|is not an|has format version)"):
                load_bytes(damaged, tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m["nodes"][0].update(op="os.system"), "not one of edgepack's operators"),
        (lambda m: m["nodes"][0]["attrs"].update(stride=[0, 1]), "its stride cannot be"),
        (lambda m: m["nodes"][0]["attrs"].update(device="cuda"), "its options should be"),
        (lambda m: m["nodes"][0].update(shape=[1, 8, 3, 9]), "wrong shape"),
        (lambda m: m["nodes"].reverse(), "nothing has written"),
        (lambda m: m["tensors"].pop(0), "tensors is missing"),
        (lambda m: m["tensors"][0].update(streams=["1"]), "not float32 of its shape"),
        (lambda m: m["inputs"][0].update(shape=[1, 4, 2**20, 2**20]), "elements"),
        (lambda m: m.update(outputs=["nothing"]), "not computed"),
    ],
)
def test_a_right_checksum_does_not_excuse_a_wrong_graph(change, message, tmp_path):
    manifest, payload = manifest_and_payload(FIXTURE.read_bytes())
    change(manifest)
    with pytest.raises(EdgepackError, match=message):
        load_bytes(sealed(manifest, payload), tmp_path)


def places(tree):
    for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield tree, key
        if isinstance(value, dict | list):
            yield from places(value)


@pytest.mark.parametrize("trials", [150, pytest.param(1500, marks=pytest.mark.slow)])
@torch.no_grad()
def test_a_mutated_graph_is_refused_or_runs_to_its_stated_shapes(trials, tmp_path):
    generator, content = random.Random(trials), FIXTURE.read_bytes()
    values = [
        None,
        True,
        -1,
        0,
        1,
        2,
        3,
        2**31 - 1,
        2**70,
        0.5,
        float("nan"),
        "",
        "v1",
        "reflect",
        [],
        [1, 1],
        {},
    ]
    loaded = 0
    for _ in range(trials):
        manifest, payload = manifest_and_payload(content)
        owner, key = generator.choice(list(places(manifest)))
        owner[key] = generator.choice(values)
        try:
            module = load_bytes(sealed(manifest, payload), tmp_path)
        except EdgepackError:
            continue
        loaded += 1
        shapes = {node["output"]: node["shape"] for node in manifest["nodes"]}
        outputs = module(torch.zeros(manifest["inputs"][0]["shape"]))
        assert [list(y.shape) for y in outputs] == [shapes[name] for name in manifest["outputs"]]
    assert 0 < loaded < trials / 2


CAPPED = """
import resource, sys
from pathlib import Path
from edgepack import EdgepackError
from edgepack.models.inputs import read_array
from edgepack.models.sources import load
used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_DATA, (used + (200 << 20),) * 2)
resource.setrlimit(resource.RLIMIT_AS, (used + (200 << 20),) * 2)
for path in map(Path, sys.argv[1:]):
    try:
        read_array(path, (1, 3)) if path.suffix == ".npy" else load(path)
    except EdgepackError as error:
        print(str(error).splitlines()[0])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on address space")
def test_oversized_files_are_refused_under_a_memory_cap(tmp_path):
    manifest, payload = manifest_and_payload(FIXTURE.read_bytes())
    manifest["tensors"] += [{**manifest["tensors"][0], "key": str(i), "shape": [2**28]} for i in range(9)]
    deflater = zlib.compressobj(1)
    bomb = b"".join(deflater.compress(b" " * 2**20) for _ in range(256)) + deflater.flush()
    files = {
        "claims.epk": (sealed(manifest, payload), 0, "over the limit of 2 GiB"),
        "bomb.epk": (sealed(bomb, payload), 0, "over the limit of 16 MiB"),
        "nested.epk": (sealed(zlib.compress(b"[" * 10**6), payload), 0, "not compressed JSON"),
        "tail.epk": (FIXTURE.read_bytes(), 2**33, "its header says"),
        "huge.epk": (epk.HEADER.pack(epk.MAGIC, 1, 0, 2**33, b""), 2**33 + epk.HEADER.size, "limit of 2 GiB"),
        "zeros.epk": (epk.HEADER.pack(epk.MAGIC, 1, 0, 2**28, b""), 2**28 + epk.HEADER.size, "checksum"),
        "huge.pt2": (b"", 2**33, "not a .pt2 file"),
    }
    for name, (content, size, _) in files.items():
        with (tmp_path / name).open("wb") as file:
            file.write(content)
            file.truncate(size or len(content))
    np.lib.format.open_memmap(tmp_path / "huge.npy", "w+", np.float32, (2**31,))
    expected = {name: message for name, (_, _, message) in files.items()} | {
        "huge.npy": "has shape [2147483648]"
    }
    command = [sys.executable, "-c", CAPPED, *(tmp_path / name for name in expected)]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    for line, message in zip(lines, expected.values(), strict=True):
        assert message in line
