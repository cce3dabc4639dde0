"""Deploying, rolling back, and surviving faults, against real servers."""

import itertools
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial

import pytest

import edgepack
from edgepack.boards import store
from edgepack.util.errors import EdgepackError
from tests.boards.servers import Relay, eventually
from tests.boards.sites import EDGEPACK, on


@on("sshd", "armv7", slow=["aarch64"])
def test_versions_are_kept_pruned_and_rolled_back(site):
    assert site.deploy(1) == site.bundles.get(site.board, 1).program.stat().st_size
    with pytest.raises(EdgepackError, match="no previous version"):
        edgepack.rollback(**site.keywords())
    site.deploy(2)
    site.deploy(3)
    assert site.deploy(3) == 0
    kept = {site.bundles.get(site.board, rounds).manifest.sha256 for rounds in (2, 3)}
    assert set(site.shell("ls versions").split()) == kept
    site.assert_runs(3)

    assert edgepack.rollback(**site.keywords())[site.server.host].model == "rotate2"
    site.assert_runs(2)
    site.assert_runs(3, "previous")
    site.assert_clean()


def test_what_is_there_does_not_cross_the_network_unless_it_is_damaged(site):
    site.deploy(1)
    site.deploy(2)
    size = site.bundles.get(site.board, 1).program.stat().st_size
    with Relay(site.server) as relay, site.through(relay).runner() as runner:
        runner.session()
        relay.sent = 0
        runner.run(site.job(1))
        assert relay.sent < size / 4
    site.deploy(1)
    site.shell("echo rot >>previous")
    with pytest.raises(EdgepackError, match="previous version is damaged"):
        edgepack.rollback(**site.keywords())
    site.assert_runs(1)
    assert site.deploy(2) > 0
    assert (
        "now runs rotate1"
        in subprocess.run([*EDGEPACK, "rollback", *site.flags()], capture_output=True, text=True).stderr
    )


def test_a_run_alone_deploys_nothing(site):
    site.deploy(1)
    with site.runner() as runner:
        result = runner.run(site.job(2, runs=4, threads=1))
    assert (result.timing, len(result.samples_ms), result.threads) == ("measured", 4, 1)
    assert len(site.shell("ls versions").split()) == 1
    site.assert_runs(1)


def test_nothing_outside_its_own_directory_is_touched(site, tmp_path):
    home = site.server.folder / "home"
    replace(site, directory="""a b/'"$(touch x)`touch y`\\n""").deploy(1)
    assert [path.name for path in (home / "a b").iterdir()] == ["""'"$(touch x)`touch y`\\n"""]
    assert not {"x", "y"} & {path.name for path in home.rglob("*")}

    (tmp_path / "theirs" / "versions" / "1.0").mkdir(parents=True)
    with pytest.raises(EdgepackError, match=r"holds files that are not edgepack's.*--remote-dir"):
        replace(site, directory=str(tmp_path / "theirs")).deploy(1)
    assert [path.name for path in (tmp_path / "theirs").rglob("*")] == ["versions", "1.0"]


@on("sshd", slow=["armv7"])
def test_a_second_benchmark_is_told_who_holds_the_board_or_waits(site, capsys):
    with ThreadPoolExecutor(1) as pool:
        with site.runner() as first:
            first.run(site.job(1))
            with pytest.raises(EdgepackError, match=r"busy with a benchmark of \S+@"):
                site.deploy(2, lock_wait_s=0)
            capsys.readouterr()
            second = pool.submit(site.deploy, 2)
            eventually(lambda: "waiting" in capsys.readouterr().err, "the second to wait")
            assert not second.done()
        second.result()
    site.assert_runs(2)


def test_the_lock_covers_other_directories_of_the_board(site):
    with site.runner() as first:
        first.run(site.job(1))
        with pytest.raises(EdgepackError, match="busy with a benchmark of another user or directory"):
            replace(site, directory=site.directory + "2").deploy(2, lock_wait_s=0)


def test_what_a_power_cut_leaves_is_cleared(site):
    site.deploy(1)
    # A live process has the id by now, but not the start time.
    site.shell(f"ln -s '{os.getpid()} 1 someone' lock && mkdir job-dead && echo half >job-dead/part")
    site.deploy(2)
    site.assert_clean()


def in_phases(site, relay, begin):
    """Log in, upload and run, calling `begin` before each. Waiting for the lock is part of none."""
    begin("login")
    with site.through(relay).runner() as runner:
        begin(None)
        runner.session()
        begin("upload")
        runner.stage(site.job(2).program)
        begin("run")
        runner.run(site.job(2))
        begin(None)


def check_cuts(site, points):
    """Each point is a phase, and the share of its bytes after which the connection is cut."""
    site.deploy(1)
    marks = []
    with Relay(site.server) as relay:
        in_phases(site, relay, lambda phase: marks.append((phase, relay.sent + relay.received)))
    sizes = {phase: end - start for (phase, start), (_, end) in itertools.pairwise(marks)}

    def arm(relay, target, share, phase):
        if phase == target:
            relay.cut_after = relay.sent + relay.received + share * sizes[phase]

    for point in points:
        with (
            Relay(site.server) as relay,
            pytest.raises(EdgepackError, match=r"127\.0\.0\.1:\d+: (the connection was lost|cannot reach)"),
        ):
            in_phases(site, relay, partial(arm, relay, *point))
        site.assert_clean()
        site.assert_runs(1)
    site.deploy(2)


def test_a_cut_in_the_upload_or_the_run_leaves_the_last_deployment(site):
    check_cuts(site, [("upload", 0.5), ("run", 0.5)])


@on(slow=["sshd", "armv7", "aarch64"])
def test_a_cut_at_any_of_twenty_points_leaves_the_last_deployment(site):
    points = itertools.product(["upload", "run"], [0.01, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9])
    check_cuts(site, [*points, ("login", 0.1), ("login", 0.5), ("login", 0.8)])


@on(slow=["sshd"])
def test_a_cut_while_switching_leaves_one_whole_version_or_the_other(site):
    for passed_bytes in range(250, 5000, 250):
        site.deploy(1)
        with Relay(site.server) as relay, site.through(relay).runner() as runner:
            runner.stage(site.job(2).program)
            relay.cut_after = relay.sent + relay.received + passed_bytes
            with suppress(EdgepackError):
                runner.activate(site.bundles.get(site.board, 2), "rotate")
        site.assert_clean()
        is_new = site.bundles.get(site.board, 2).manifest.sha256 in site.shell("readlink run")
        site.assert_runs(2 if is_new else 1)
        if is_new:
            site.assert_runs(1, "previous")


@on("sshd", slow=["armv7", "aarch64"])
def test_a_cut_ends_a_running_program(site):
    site.deploy(1)
    with Relay(site.server) as relay, ThreadPoolExecutor(1) as pool, site.through(relay).runner() as runner:
        running = pool.submit(runner.run, site.job(2, "hang", threads=1))
        site.wait_for_program()
        relay.cut()
        assert "connection was lost" in str(running.exception())
    site.assert_clean()
    site.assert_runs(1)


@on("sshd", slow=["armv7"])
def test_a_board_that_hears_nothing_more_cleans_up(site, monkeypatch):
    site.deploy(1)
    monkeypatch.setattr(store, "SILENCE_S", 4)
    with Relay(site.server) as relay, site.through(relay).runner() as runner:
        runner.stage(site.job(2).program)
        assert "lock" in site.shell("ls")
        relay.frozen = True
        site.assert_clean()
        relay.cut()


@on("sshd", slow=["armv7", "aarch64"])
def test_a_hung_or_crashed_program_is_explained(site):
    site.deploy(1)
    with site.runner() as runner:
        with pytest.raises(EdgepackError, match=r"did not end within 1 s.*--timeout"):
            runner.run(site.job(2, "hang", threads=1, deadline_s=1))
        with pytest.raises(EdgepackError, match=r"status 139.*SIGSEGV"):
            runner.run(site.job(2, "crash"))
    site.assert_clean()
    site.assert_runs(1)


def test_a_program_that_ignores_its_deadline_is_killed(site, tmp_path):
    site.deploy(1)
    (tmp_path / "sleeper").write_text("#!/bin/sh\nsleep 1000\n")
    with site.runner() as runner:
        with pytest.raises(EdgepackError, match="did not end within 1 s"):
            runner.run(replace(site.job(1, deadline_s=1), program=tmp_path / "sleeper"))
        site.assert_clean()
        assert runner.run(site.job(2)).samples_ms


@on("armv7", slow=["aarch64"])
def test_a_full_disk_is_explained_and_still_allows_a_rollback(site):
    site.as_root(f"mkdir -p {site.directory} && mount -t tmpfs -o size=2m,uid=1000 small {site.directory}")
    site.deploy(1)
    site.deploy(2)
    full = rf"the disk that holds {site.directory} is full.*--remote-dir"
    fill = "{ cat /dev/zero >versions/filler || true; }"
    with site.runner() as runner:
        # It fills up after the upload has been allowed.
        runner.stage(site.job(3).program)
        site.shell(fill)
        with pytest.raises(EdgepackError, match=full):
            runner.run(site.job(3))
    site.shell(fill)
    with pytest.raises(EdgepackError, match=full):
        site.deploy(3)
    site.assert_clean()
    site.assert_runs(2)
    edgepack.rollback(**site.keywords())
    site.assert_runs(1)


@on("armv7", slow=["aarch64"])
def test_noexec_and_read_only_mounts_name_the_directory_and_the_option(site):
    site.as_root(f"mkdir -p {site.directory} && mount -t tmpfs -o uid=1000 own {site.directory}")
    site.deploy(1)
    site.as_root(f"mount -o remount,noexec {site.directory}")
    with pytest.raises(EdgepackError, match=rf"may not run in {site.directory}.*noexec.*--remote-dir"):
        site.deploy(2)
    site.assert_clean()
    site.as_root(f"mount -o remount,exec,ro {site.directory}")
    with pytest.raises(EdgepackError, match=rf"cannot write to {site.directory}.*Read-only.*--remote-dir"):
        site.deploy(2)
    site.assert_runs(1)
