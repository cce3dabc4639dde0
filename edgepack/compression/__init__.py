"""`edgepack.compress` joins the methods to a board's latency, where one is named."""

from dataclasses import replace
from typing import Any

from torch import nn

from edgepack.formats.project import load_project
from edgepack.hardware.profile import Profile
from edgepack.methods import api
from edgepack.methods.api import Compression
from edgepack.models.sources import ModelSource
from edgepack.util.errors import EdgepackError
from edgepack.util.files import StrPath
from edgepack.util.progress import note


def compress(model: ModelSource, method: str = "lowrank", **arguments: Any) -> nn.Module:
    """Return a compressed copy of the model, as in `compress(model, flops=0.5, example_input=x)`.

    It takes the arguments of `compress_with_plan`, which also returns the plan, the scores, and the
    agreement with the original that this prints on stderr.
    """
    result = compress_with_plan(model, method, **arguments)
    note("\n".join(result.findings()))
    return result.model.module


def compress_with_plan(
    model: ModelSource,
    method: str = "lowrank",
    *,
    latency: float | str | None = None,
    board: StrPath | Profile | None = None,
    threads: int | None = None,
    **arguments: Any,
) -> Compression:
    """Compress a model. `latency` is the share of its time on `board` that may remain, or a time: "25ms".

    With a board, the plan has the times before and after. The other arguments are those of
    `edgepack.methods.api.compress_with_plan`.
    """
    if latency is None and board is None and threads is None:
        return api.compress_with_plan(model, method, **arguments)
    if board is None and not load_project().settings.board:
        raise EdgepackError("a time is that of some board; give --board (`edgepack boards` lists them)")
    from edgepack.compression.latency_budget import BoardTimes  # It imports TVM.

    with BoardTimes(board, threads, latency) as times:
        budget_for = None if latency is None else times.budget
        result = api.compress_with_plan(model, method, budget_for=budget_for, **arguments)
        return replace(result, plan=times.with_times(result.plan, result.original.graph, result.model.graph))
