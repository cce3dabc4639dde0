"""Go back to the deployment before the last."""

from typing import Unpack

from edgepack.boards.select import Hosts, SshKeywords, find_target
from edgepack.boards.ssh import SshBoard
from edgepack.boards.store import Version
from edgepack.hardware.profile import Profile
from edgepack.util.errors import EdgepackError
from edgepack.util.files import StrPath
from edgepack.util.progress import note


def rollback(
    board: StrPath | Profile | None = None, *, host: Hosts = None, **ssh: Unpack[SshKeywords]
) -> dict[str, Version]:
    """Swap each host's current and previous deployments, and return what each now runs.

    `board` serves only to find hosts in `edgepack.toml`. A host that fails does not stop the others.
    """
    target = find_target(board, host, **ssh)
    if not target.hosts:
        raise EdgepackError("there is no host to roll back; give --host, or name one in edgepack.toml")
    versions, failures = {}, []
    for name in target.hosts:
        try:
            with SshBoard(name, target.options) as remote:
                versions[name] = remote.roll_back()
            note(f"{name} now runs {versions[name]}.")
        except EdgepackError as error:
            failures.append(str(error))
    if failures:
        raise EdgepackError("\n".join(failures))
    return versions
