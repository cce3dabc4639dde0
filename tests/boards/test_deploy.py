"""The whole path, from a PyTorch module to a report."""

import hashlib
import json
import re
import shutil
import signal
import socket
import subprocess
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from torch import nn

import edgepack
from edgepack.boards.select import find_target
from edgepack.boards.ssh import SshRunner
from edgepack.cli import main
from edgepack.deployment import HostsFailed
from edgepack.deployment.outputs import output_paths, top_predictions
from edgepack.formats.preprocessing import Preprocessing
from edgepack.formats.project import load_project
from edgepack.formats.record import read_records
from edgepack.models.model import Model
from edgepack.util.errors import EdgepackError
from tests.boards.servers import Relay, make_key
from tests.boards.sites import EDGEPACK, on

SHAPE = (1, 3, 8, 8)
CLASSES = ("ant", "bee", "cat", "dog", "eel", "fox")
NAME = "=<script>'$(touch x)' [red]"


def classifier():
    torch.manual_seed(0)
    module = nn.Sequential()
    layers = {NAME: nn.Conv2d(3, 8, 3, padding=1), "relu": nn.ReLU(), "pool": nn.AdaptiveAvgPool2d(1)}
    for name, layer in (layers | {"flat": nn.Flatten(), "head": nn.Linear(8, 6)}).items():
        module.add_module(name, layer)
    return Model(module, [SHAPE], "tiny", preprocessing=Preprocessing(classes=CLASSES))


@pytest.fixture(scope="module")
def tiny():
    return classifier()


@pytest.fixture(scope="module")
def epk(tiny, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "tiny.epk"
    edgepack.save(tiny, path)
    return path


@pytest.fixture(scope="module")
def built(tiny, tmp_path_factory):
    return edgepack.build(tiny, "host", tmp_path_factory.mktemp("built"), library=False)


@pytest.fixture
def command(capsys):
    """Run `edgepack` in this process, which has torch loaded, and return its status, stdout and stderr."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ending:
            main(list(map(str, arguments)))
        return ending.value.code, *capsys.readouterr()

    return run


def written():
    return sorted(path.name for path in Path().iterdir() if path.name != "home")


@pytest.mark.parametrize("board", ["odroid", "pi4"])
def test_without_a_host_it_runs_under_qemu_and_says_that_the_time_is_an_estimate(board, epk, tiny, command):
    x = np.random.default_rng(1).standard_normal(SHAPE).astype(np.float32)
    np.save("x.npy", x)
    status, stdout, stderr = command(
        "deploy", epk, "--board", board, "--input=x.npy", "--save-output=y.npy", "--json"
    )
    assert status == 0, stderr
    record, (folder,) = json.loads(stdout), Path("edgepack-runs").iterdir()
    assert record == json.loads((folder / "run.json").read_text())
    assert "under QEMU" in stderr and str(folder / "report.html") in stderr
    assert "not measured" in (folder / "report.html").read_text()
    assert (record["board"], record["timing"], record["threads"]) == (board, "estimated", 4)

    macs = {layer["name"]: layer["macs"] for layer in record["layers"] if layer["macs"]}
    assert macs == {NAME: 8 * 8 * 8 * 27, "head": 48}
    assert record["macs"] == sum(macs.values())
    assert record["latency_ms"] == pytest.approx(sum(layer["latency_ms"] for layer in record["layers"]))
    assert record["instructions"] > record["macs"] / 4
    want = tiny.module(torch.from_numpy(x)).detach()
    np.testing.assert_allclose(np.load("y.npy"), want, atol=1e-5)
    assert record["max_abs_error"] == pytest.approx(np.abs(np.load("y.npy") - want.numpy()).max(), abs=1e-6)
    best = {"label": CLASSES[want.argmax()], "probability": pytest.approx(want.softmax(1).max().item())}
    assert record["predictions"][0] == best


def test_the_terminal_shows_the_users_names_and_a_measured_time(epk, built, command):
    status, stdout, _ = command(
        "deploy", epk, "--bundle", built.directory, "--runs=7", "--threads=1", "-o", "out"
    )
    (record,) = read_records("out")
    assert (status, record.timing, len(record.samples_ms), record.host) == (0, "measured", 7, None)
    assert record.latency_ms == sorted(record.samples_ms)[3]
    assert record.cold_ms and record.peak_memory_bytes and record.before and not record.predictions
    assert NAME in stdout and "Total" in stdout
    assert written() == ["out"]


def test_an_image_shaped_output_is_saved_as_an_image():
    negate = nn.Conv2d(3, 3, 1, bias=False)
    negate.weight.data = -torch.eye(3).reshape(3, 3, 1, 1)
    model = Model(negate, [SHAPE], preprocessing=Preprocessing(mean=(0.5,), std=(0.25,)))
    pixels = np.random.default_rng(0).integers(0, 256, (8, 8, 3), dtype=np.uint8)
    Image.fromarray(pixels).save("in.png")
    edgepack.deploy(model, "host", inputs="in.png", save_output="out.png")
    np.testing.assert_array_equal(Image.open("out.png"), 255 - pixels)


def test_several_outputs_are_numbered_and_probabilities_are_left_alone():
    assert output_paths([Path("y.npy")], [(1, 2), (1, 3)]) == [Path("y-0.npy"), Path("y-1.npy")]
    assert top_predictions(np.array([[0.25, 0.75]]), ["a", "b"])[0].probability == 0.75
    assert top_predictions(np.zeros((1, 2, 4, 4)), ["a", "b"]) == []


def test_a_corrupt_weight_fails_the_deployment_and_leaves_the_last_one(tiny, built, site):
    good = edgepack.deploy(tiny, bundle=built, out="good", inputs=torch.ones(SHAPE), **site.keywords())
    assert (good.timing, good.host, good.deployed_to) == (
        "measured",
        site.server.host,
        f"{site.directory}/run",
    )
    shutil.copytree(built.directory, "bad")
    program, weight = Path("bad/run").read_bytes(), tiny.module.head.weight[2, 5].detach().numpy()
    assert program.count(weight.tobytes()) == 1
    Path("bad/run").write_bytes(program.replace(weight.tobytes(), (weight + np.float32(1)).tobytes()))
    with pytest.raises(EdgepackError, match="checksum"):
        edgepack.deploy(tiny, bundle="bad", out="out", **site.keywords())

    # With a checksum to match, only the comparison with PyTorch can find it.
    digest = hashlib.sha256(Path("bad/run").read_bytes()).hexdigest()
    Path("bad/bundle.json").write_text(built.manifest.model_copy(update={"sha256": digest}).model_dump_json())
    with pytest.raises(EdgepackError, match="differs from PyTorch"):
        edgepack.deploy(tiny, bundle="bad", out="out", save_output="y.npy", **site.keywords())
    assert not Path("out").exists() and not Path("y.npy").exists()
    assert Path(site.directory, "run").read_bytes() == program
    site.assert_clean()


@on("armv7", slow=["aarch64"])
def test_a_whole_emulated_machine_is_recognised_and_labelled(tiny, site):
    record = edgepack.deploy(tiny, "auto", runs=2, out="out", **site.keywords())
    assert (record.board, record.timing, record.cpus, record.threads) == (site.board, "emulated", [0, 1], 2)
    assert "is a QEMU machine" in Path("out/report.html").read_text()
    with Relay(site.server) as relay:
        with pytest.raises(EdgepackError, match=f"the profile pi5 is for .*; use --board {site.board}"):
            edgepack.deploy(tiny, "pi5", **site.through(relay).keywords())
        assert relay.sent < 10_000


def test_eight_hosts_run_into_one_report_with_one_of_them_down(epk, built, site, command):
    with ExitStack() as stack:
        down = stack.enter_context(socket.socket())
        down.bind(("127.0.0.1", 0))
        servers = [stack.enter_context(Relay(site.server)).server for _ in range(7)]
        Path("known").write_text("".join(server.known_hosts_line for server in servers))
        hosts = [server.host for server in servers]
        dead = f"127.0.0.1:{down.getsockname()[1]}"
        flags = [
            *site.flags()[1:],
            "--known-hosts=known",
            *(f"--host={host}" for host in [*hosts[:3], dead, *hosts[3:]]),
        ]
        status, stdout, stderr = command(
            "deploy", epk, "--bundle", built.directory, "--json", "-o", "out", *flags
        )
    assert status == 1
    assert f"1 of 8 hosts failed:\n{dead}: cannot reach" in stderr
    assert [record["host"] for record in json.loads(stdout)] == hosts
    assert [record.host for record in read_records("out")] == hosts
    page = Path("out/report.html").read_text()
    assert all(host in page for host in hosts) and f"Failed: {dead}" in page
    site.assert_clean()


@on(slow=["armv7"])
def test_different_boards_run_side_by_side_and_a_late_failure_loses_nothing(tiny, site, sshd, jump_host):
    servers = {"a15": site.server, "pc": sshd, "taken": jump_host}
    Path("known").write_text("".join(server.known_hosts_line for server in servers.values()))
    Path("config").write_text(
        "".join(
            f"Host {name}\nHostName 127.0.0.1\nPort {server.port}\n"
            f"User {server.user}\nIdentityFile {server.identity}\n"
            for name, server in servers.items()
        )
    )
    (jump_host.folder / "home" / "mixed" / "theirs").mkdir(parents=True)
    with pytest.raises(HostsFailed, match="taken: mixed holds files") as failure:
        edgepack.deploy(
            tiny, host=list(servers), ssh_config="config", known_hosts="known", remote_dir="mixed"
        )
    assert [(record.host, record.board) for record in failure.value.records] == [
        ("a15", "odroid"),
        ("pc", "host"),
    ]


@pytest.mark.parametrize("hosts", [1, pytest.param(2, marks=pytest.mark.slow)])
@on("sshd", slow=["armv7", "aarch64"])
def test_ctrl_c_ends_the_program_and_frees_the_board(site, hosts):
    site.deploy(1)
    Path("net.py").write_text("import torch\nprint('noise')\nnet = torch.nn.ReLU()\n")
    hung = site.bundles.get(site.board, 2, "hang").directory
    flags = [*site.flags(), *[f"--host=ssh://{site.server.host}"] * (hosts - 1)]
    arguments = [
        *EDGEPACK,
        "deploy",
        "net.py:net",
        "--shape=1,3,7",
        f"--bundle={hung}",
        "--threads=1",
        *flags,
    ]
    # A shell starts background jobs with SIGINT ignored, and the tests may be one.
    options = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL), "text": True}
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options) as process:
        try:
            site.wait_for_program()
        finally:
            process.send_signal(signal.SIGINT)
        stdout, stderr = process.communicate()
    assert (process.returncode, stdout) == (130, "")
    assert stderr.endswith("interrupted\n") and "Traceback" not in stderr
    assert not Path("edgepack-runs").exists()
    site.assert_clean()
    site.assert_runs(1)


def test_each_common_mistake_gives_one_clear_error_and_writes_nothing(epk, built, site, command, home):
    np.save(home / "wrong.npy", np.zeros((1, 3, 9, 9), np.float32))
    (home / "odd.py").write_text(
        "import torch\nclass Odd(torch.nn.Module):\n"
        "    def forward(self, x):\n        return torch.cumsum(x, 1)\n"
    )
    stranger = make_key(home / "stranger")
    (home / "changed").write_text(f"[127.0.0.1]:{site.server.port} {stranger}\n")
    here, there = [epk, "--board=host"], [epk, "--board=host", *site.flags()]
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        mistakes = {
            "absent.epk": ["absent.epk", "--board=host"],
            "cannot read absent.npy": [*here, "--input=absent.npy"],
            "unknown board 'pi9'": [epk, "--board=pi9"],
            "no board is named": [epk],
            "give --host": [epk, "--board=auto"],
            r"has shape \[1, 3, 9, 9\]": [*here, f"--input={home}/wrong.npy"],
            "cumsum": [f"{home}/odd.py:Odd", "--shape=1,3,8,8", "--board=host"],
            "save it as .npy": [*here, "--save-output=y.png"],
            "not a writable folder": [*here, f"--out={home}/wrong.npy/out"],
            "more than host has cores": [*here, "--threads=5000"],
            "built for host.*not for pi4": [epk, "--board=pi4", f"--bundle={built.directory}"],
            "profile odroid is for armv7": [epk, "--board=odroid", *site.flags()],
            "cannot reach": [*here, *site.flags()[1:], f"--host=127.0.0.1:{closed.getsockname()[1]}"],
            "login as .* was refused": [*there, f"--identity={home}/stranger"],
            "host key is unknown": [*there, f"--known-hosts={home}/empty"],
            "host key has changed": [*there, f"--known-hosts={home}/changed"],
        }
        for message, arguments in mistakes.items():
            status, stdout, stderr = command("deploy", *arguments)
            assert (status, stdout, written()) == (1, "", []), message
            assert re.search(f"(?s)^error: .*{message}", stderr, re.MULTILINE), stderr


def test_a_model_too_large_for_the_board_is_refused_before_the_upload(tiny, built, site):
    shutil.copytree(built.directory, "huge")
    Path("huge/bundle.json").write_text(
        built.manifest.model_copy(update={"working_bytes": 1 << 50}).model_dump_json()
    )
    with pytest.raises(EdgepackError, match="MiB are available"):
        edgepack.deploy(tiny, bundle="huge", **site.keywords())
    assert not Path(site.directory).exists()


def test_the_project_file_supplies_the_model_the_board_and_the_host(epk, site, command, monkeypatch):
    shutil.copy(epk, "my net.epk")
    table = "".join(f"{name} = '{value}'\n" for name, value in site.keywords().items())
    Path("edgepack.toml").write_text(
        f"model = 'my net.epk'\nboard = 'host'\n[boards.host]\nthreads = 1\n{table}"
    )
    Path("below").mkdir()
    monkeypatch.chdir("below")
    record = json.loads(command("deploy", "--json")[1])
    assert (record["host"], record["threads"], record["macs"]) == (site.server.host, 1, 13872)
    with find_target("host").open() as runner:
        assert isinstance(runner, SshRunner)
    assert find_target("host", "other").hosts == ("other",)
    assert find_target("pi4").hosts == find_target("host", emulate=True).hosts == ()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[boards.odriod]\nhost = 'a'", "names the board 'odriod'"),
        ("[board.odroid]\nhost = 'a'", "board: Input should be a valid string"),
        ("host = 'a'", "host: unknown key"),
        ("[boards.odroid]\nhost = ''", "boards.odroid.host"),
        ("[boards.odroid]\n[boards.ODROID]", "two tables"),
        ("version = 2", "version"),
        ("model = net.epk", "not valid TOML"),
    ],
)
def test_a_mistake_in_the_project_file_is_never_a_silent_emulation(text, message):
    Path("edgepack.toml").write_text(text)
    with pytest.raises(EdgepackError, match=message):
        find_target("odroid")


def test_the_project_file_gives_its_model_weights_shape_and_preprocessing_by_any_name(monkeypatch, command):
    Path("net.py").write_text("import torch\ndef Net():\n    return torch.nn.Conv2d(3, 1, 1, bias=False)\n")
    torch.save({"weight": torch.ones(1, 3, 1, 1)}, "net.pt")
    Path("below").mkdir()
    Image.new("RGB", (4, 4), "white").save("below/in.png")
    text = "model = 'net.py:Net'\nweights = 'net.pt'\nshape = [1, 3, 4, 4]\n"
    Path("edgepack.toml").write_text(text)
    monkeypatch.chdir("below")
    deploy = ("deploy", "../below/../net.py:Net", "--board=host", "--input=in.png", "--save-output=y.npy")
    assert "does not say how pictures are normalised" in command(*deploy)[2]
    Path("../edgepack.toml").write_text(f"{text}mean = 0.5\nstd = [0.25]\n")
    for flags, value in (([], 6), (["--mean=0", "--std=1"], 3)):
        assert command(*deploy, *flags)[0] == 0
        np.testing.assert_allclose(np.load("y.npy"), np.full((1, 1, 4, 4), value))
    assert load_project().model_keywords("resnet18", None, None, None) == {
        "outputs": None,
        "weights": None,
        "shape": None,
        "preprocessing": {},
    }


def test_no_output_overwrites_an_input(epk, built, command):
    np.save("x.npy", np.ones(SHAPE, np.float32))
    Path("link.npy").symlink_to("x.npy")
    deploy = ("deploy", epk, "--bundle", built.directory)
    assert command(*deploy, "-o", "dense")[0] == 0
    before = [path.read_bytes() for path in (Path("x.npy"), Path("dense/run.json"))]
    for flags in (
        ["--input=x.npy", "--save-output=./x.npy"],
        ["--input=link.npy", "--save-output=x.npy"],
        ["--original=dense", "--out=dense"],
        ["--original=dense/run.json", "--out=dense/../dense"],
    ):
        status, _, stderr = command(*deploy, *flags)
        assert status == 1 and "would destroy the input" in stderr
    assert before == [path.read_bytes() for path in (Path("x.npy"), Path("dense/run.json"))]


def test_estimates_from_cold_caches_or_other_coefficients_are_not_compared(tiny, capsys):
    bundle = edgepack.build(tiny, "pi4", "bundle", library=False)
    Path("pi4.toml").write_text("version = 1\nbase = 'pi4'\nllc_bytes = 4096\n")
    warm = edgepack.deploy(tiny, bundle=bundle, threads=1)
    for board, warmup, cause in (("pi4", 0, "warmup"), ("pi4.toml", 3, "llc_bytes")):
        other = edgepack.deploy(tiny, board, bundle=bundle, threads=1, warmup=warmup, original=warm)
        assert other.original is None and f"differ in {cause}" in capsys.readouterr().err
        with pytest.raises(EdgepackError, match=f"differ in {cause}"):
            edgepack.compare_runs(other, warm)


def test_a_model_with_nothing_to_compute_has_a_record_and_a_report():
    record = edgepack.deploy(nn.Identity(), "pi4", example_input=torch.ones(SHAPE), out="out")
    assert (record.macs, record.max_abs_error) == (0, 0) and Path("out/report.html").exists()
    assert edgepack.compare_runs(record, "out", 0)[0].passed


def test_doctor_runs_a_kernel_on_the_board_and_deploys_nothing(site, command):
    status, stdout, _ = command("doctor", "--json", *site.flags())
    checks = {check["name"]: check for check in json.loads(stdout)}
    assert status == 0
    assert {checks[name]["status"] for name in ("compiler", "linker", "board", "test run")} == {"ok"}
    assert "of PyTorch" in checks["test run"]["detail"]
    assert not Path(site.directory, "run").exists()
    status, stdout, _ = command("doctor", "--board=pi4", *site.flags())
    assert status == 1 and "failed" in stdout


def test_the_documented_ci_workflow_passes_and_then_catches_a_slowdown(command):
    page = (Path(edgepack.__file__).parents[1] / "docs" / "deploy.md").read_text()
    steps = yaml.safe_load(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])["jobs"]["latency"]["steps"]
    lines = [
        line.partition("#")[0]
        for step in steps
        for line in step.get("run", "").splitlines()
        if line.startswith("edgepack")
    ]
    store = re.search(r"^edgepack deploy .*--out baseline$", page, re.MULTILINE)[0]

    def statuses(*lines):
        return [command(*line.split()[1:])[0] for line in lines]

    model = classifier()
    edgepack.save(model, "model.epk")
    assert statuses(store, *lines) == [0, 0, 0, 0]
    model.module.relu = nn.Sequential(nn.ReLU(), nn.Conv2d(8, 8, 3, padding=1))
    edgepack.save(model.with_module(model.module), "model.epk")
    assert statuses(*lines) == [0, 0, 3]


@pytest.mark.parametrize(
    "call",
    [
        edgepack.deploy,
        edgepack.doctor,
        edgepack.rollback,
        lambda **keywords: edgepack.tune("resnet20", "host", **keywords),
        lambda **keywords: edgepack.evaluate("resnet20", "data", **keywords),
    ],
)
def test_a_misspelt_keyword_is_refused(call):
    with pytest.raises(TypeError, match="unexpected keyword argument 'identify'"):
        call(identify="key")
