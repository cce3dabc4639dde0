"""Decide whether a model that has passed its check on a board becomes that board's program."""

from __future__ import annotations

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from edgepack.boards.ssh import SshRunner
from edgepack.formats.bundle import Bundle
from edgepack.formats.project import Project, model_key
from edgepack.util.formatting import printable
from edgepack.util.progress import note

if TYPE_CHECKING:
    from edgepack.models.model import Model


@dataclass(frozen=True)
class ReplacePolicy:
    origin: str
    """The versions of one model share it. It is a digest, so that no local path reaches the board."""
    trial_reason: str | None
    replace: bool | None

    @classmethod
    def of(
        cls, spec: Any, weights: Any, model: Model, project: Project, replace: bool | None
    ) -> ReplacePolicy:
        from edgepack.models.zoo import ZOO

        # Names such as `Net` or `model` say little, so the place that the model came from decides.
        reason = "its weights are random" if model.random_weights else None
        if spec is None or (isinstance(spec, str) and spec in ZOO):
            origin: object = (
                model.name,
                str(Path(weights).expanduser().parent.resolve()) if weights else None,
            )
            if spec is None or not weights:
                reason = reason or "it is edgepack's sample model"
        elif isinstance(spec, str | os.PathLike):
            key = model_key(spec)
            origin = key if os.path.isabs(key) else (key, str(project.folder))
        else:
            layout = [(name, tuple(tensor.shape)) for name, tensor in model.module.named_parameters()]
            origin = (model.name, str(project.folder), layout)
        return cls(hashlib.sha256(ascii(origin).encode()).hexdigest(), reason, replace)

    def settle(self, runner: SshRunner, bundle: Bundle) -> dict[str, str]:
        """Deploy the bundle if that is allowed, and return the record's fields that say what happened."""
        if self.replace is False:
            return {"not_deployed": "--no-replace was given"}
        if not self.replace and (reason := self.trial_reason or runner.obstacle(bundle, self.origin)):
            note(f"{runner.host}: not deployed, since {printable(reason)}. Add --replace to deploy it.")
            return {"not_deployed": reason}
        return {"deployed_to": runner.activate(bundle, self.origin)}
