"""What every command shares: its help, and how it ends on a signal."""

import os
import signal
import subprocess
import sys

import pytest

from edgepack import cli


@pytest.mark.parametrize("command", [[], *([name] for name in cli._COMMANDS)], ids=str)
def test_help_shows_no_value_for_a_flag(command, capsys):
    with pytest.raises(SystemExit):
        cli.main([*command, "--help"])
    printed = capsys.readouterr().out
    assert "--help" in printed and "bool>" not in printed


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_leaves_no_temporary_folder(number, tmp_path):
    (tmp_path / "tmp").mkdir()
    (tmp_path / "slow.py").write_text("import time\nprint('waiting', flush=True)\ntime.sleep(60)\n")
    command = [sys.executable, "-m", "edgepack", "build", "slow.py:net", "--board", "host", "-o", "out"]
    with subprocess.Popen(
        command,
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(tmp_path / "tmp")},
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),  # The tests may run under nohup.
    ) as process:
        assert b"waiting\n" in process.stderr and list(tmp_path.glob("tmp/edgepack-*"))
        process.send_signal(number)
        assert process.communicate()[1].endswith(b"interrupted\n") and process.returncode == 128 + number
    assert not list(tmp_path.glob("tmp/edgepack-*"))
