"""Keep a frontier in its folder: begin one, or go on with one that was made from the same things."""

import os
from dataclasses import asdict
from pathlib import Path

from edgepack.compiler.tuning import Tuning
from edgepack.compression.timer import CandidateTimer
from edgepack.formats.accuracy import MEASURES
from edgepack.formats.frontier import FILE, PAGE, Frontier
from edgepack.graph.graph import Shape
from edgepack.methods.layers import excluded_names
from edgepack.models.model import Model, model_digest
from edgepack.optimizing.stages import Tools
from edgepack.training.evaluation import Evaluator
from edgepack.util.digests import code_digest, digest
from edgepack.util.progress import note
from edgepack.util.store import INDEX, Store

_FILES = FILE, PAGE, "point[0-9]*.epk"


def frontier_store(folder: Path) -> Store:
    return Store(folder, FILE, _FILES)


def files_in(folder: Path) -> list[Path]:
    """List the files that a search may replace or move."""
    return [path for pattern in (*_FILES, INDEX) for path in folder.glob(pattern)]


def key_of(tools: Tools, metric_key: object, *evaluators: Evaluator) -> str:
    """Digest all that the points depend on, but for the goals. A user's own loss may depend on anything."""
    context, timer, examples = tools.context, tools.timer, tools.context.examples.shuffled
    return digest(
        [
            model_digest(tools.given),
            context.model.graph.outputs,
            metric_key,
            excluded_names(context.layers),
            [tools.sizes.frames, tools.sizes.keeps_size],
        ],
        (examples if context.recipe.epochs else examples.first(tools.samples)).fingerprint(),
        [(each.samples.fingerprint(), round(each.baseline.score.value, 5)) for each in evaluators],
        [timer.profile, timer.costs.threads, timer.costs.scales, Tuning.load(timer.costs.core).records],
        [timer.target.hosts[:1], timer.timing],
        [asdict(context.recipe), context.loss and os.urandom(8), code_digest()],
    )


def begun(
    key: str, original: Model, timer: CandidateTimer, held_out: Evaluator, frames: Shape | None
) -> Frontier:
    """Start a frontier with the original's own figures."""
    note("The original")
    cost, score = timer.cost(original, held_out.samples), held_out.baseline.score
    return Frontier(
        key=key,
        model=original.name,
        random_weights=original.random_weights,
        board=timer.profile.name,
        threads=timer.costs.threads,
        timing=timer.timing,
        measure=score.measure,
        labelled=held_out.labelled,
        unit=MEASURES[score.measure].unit,
        score=score.points * score.value if held_out.labelled else None,
        examples=len(held_out.samples),
        frames=f"{frames[1]}x{frames[0]}" if frames else None,
        original=cost,
    )


def resumed(store: Store, key: str) -> Frontier | None:
    """Load the search so far. One of another model, data, metric, board or settings moves aside."""
    if not store.has(key, FILE):
        store.set_aside(path.name for path in files_in(store.folder) if path.name != INDEX)
        return None
    frontier = Frontier.load(store.folder)
    note(f"Going on from the {len(frontier.points)} point(s) in {store.folder}")
    return frontier
