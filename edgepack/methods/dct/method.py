"""`--method dct` runs CNNpack from end to end.

Every kernel goes through the orthonormal 2-D DCT, and may give up a cluster centre. The `packer` then chooses
the steps and rounds. With epochs, the coefficients that are left train unrounded, and are packed again under
the same mask, so that the file keeps its size.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from torch import Tensor, nn

from edgepack.methods.core.context import Context, Outcome
from edgepack.methods.core.finetuning import finetune
from edgepack.methods.core.plan import NOT_PLANNED, LayerPlan, Plan
from edgepack.methods.dct.centres import cluster
from edgepack.methods.dct.options import DctOptions
from edgepack.methods.dct.packer import Packer, require_reachable
from edgepack.methods.dct.storage import Packing, Storage
from edgepack.methods.dct.thinning import MaskedTraining, largest
from edgepack.methods.dct.weights import Weight, find_weights
from edgepack.models.model import Model
from edgepack.training.devices import from_first_process
from edgepack.util.errors import EdgepackError


def run(context: Context, options: DctOptions) -> Outcome:
    storage = Storage.of(context)
    context = storage.context
    weights, reasons = find_weights(context.model, context.layers)
    steps = _steps_of(context.plan, weights, reasons) if context.plan else {}
    if context.plan:
        reasons |= {weight.layer.name: NOT_PLANNED for weight in weights}
        weights = list(steps)
    if not weights:
        raise EdgepackError(
            f"{context.model.name} has no weight to pack ({'; '.join(dict.fromkeys(reasons.values()))}); "
            "leave some convolution or dense layer in"
        )
    original = context.model
    centres = cluster(
        {w: w.coefficients(original.graph) for w in weights}, options.centres, context.recipe.seed
    )
    # Machines may cluster differently, and all have to train around the same centres.
    shared = from_first_process([centres.get(weight) for weight in weights])
    centres = {weight: own for weight, own in zip(weights, shared, strict=True) if own}
    if options.ratio:
        require_reachable(storage, weights, centres, options.ratio)

    def pack(model: Model, masks: Mapping[Weight, Tensor]) -> tuple[nn.Module, Packing]:
        packer = Packer(storage, options, model, weights, centres, masks)
        if options.density and not masks and not context.recipe.epochs:
            packer.masks = {
                w: largest(r, options.density) for w, r in packer.residuals.items() if w.runs_sparse
            }
        packing = packer.at_ratio(options.ratio) if options.ratio else packer.at_steps(steps)
        return packer.build(packing), packing

    before, (module, packing) = original.module, pack(original, {})
    if context.recipe.epochs:
        training = MaskedTraining(packing, options.density)
        finetune(context, module, asdict(options) | {"steps": list(steps.values())}, extension=training)
        before, (module, packing) = module, pack(original.with_module(module), training.masks())
    module = storage.finished(module, packing, before, options)
    ratio = storage.float_bytes / storage.file_bytes(packing)
    return Outcome(module, _describe(storage, packing, reasons, ratio), label=f"dct{ratio:.0f}x")


def _steps_of(plan: Plan, weights: Sequence[Weight], reasons: Mapping[str, str]) -> dict[Weight, float]:
    by_name = {weight.name: weight for weight in weights}
    obstacles = {
        **reasons,
        **{w.layer.name: "each of its weights has a row" for w in weights if w.name != w.layer.name},
    }
    obstacles |= {
        r.name: "excluded" for r in plan.layers if reasons.get(r.name.rpartition(".")[0]) == "excluded"
    }
    steps = {}
    for row in plan.rows_to_apply(dict.fromkeys(by_name, ("dct",)), obstacles):
        if row.step is None:
            raise EdgepackError(f"{row.name}: give the plan the form dct with a step, or the form dense")
        steps[by_name[row.name]] = row.step
    return steps


def _describe(storage: Storage, packing: Packing, reasons: Mapping[str, str], ratio: float) -> Plan:
    """Give each packed tensor a row. A layer's MACs and weights, which do not change, stand in its first."""
    context, rows = storage.context, []
    for layer in context.layers:
        own: list[dict[str, Any]] = [
            {
                "name": weight.name,
                "form": "dct",
                "step": packed.step,
                "density": int(packed.qvalues.count_nonzero()) / packed.qvalues.numel(),
                "bytes": len(packed.streams()[0]),
            }
            for weight, packed in packing.items()
            if weight.layer is layer
        ]
        rows.append(
            LayerPlan.of(layer, None, None if own else reasons[layer.name], **(own[0] if own else {}))
        )
        rows += [LayerPlan(**columns) for columns in own[1:]]
    kept = sum(int(packed.qvalues.count_nonzero()) for packed in packing.values())
    density = kept / sum(packed.qvalues.numel() for packed in packing.values())
    summary = (
        f"The file is {ratio:.2f} times smaller than the "
        f"{storage.float_bytes:,} bytes of float32 parameters. Coded weights take "
        f"{sum(row.bytes or 0 for row in rows):,} bytes of it; {density:.1%} of their values are not zero."
    )
    return context.describe(rows, notes=(summary,))
