"""CNNpack from end to end: cluster, quantise, fine-tune under the mask, quantise again."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict

from torch import Tensor, nn

from edgepack.methods.context import Context, Outcome
from edgepack.methods.dct.centres import cluster
from edgepack.methods.dct.masking import MaskedTraining
from edgepack.methods.dct.options import DctOptions
from edgepack.methods.dct.packer import Packer, Packing, file_bytes, float_bytes, require_reachable
from edgepack.methods.dct.weights import Weight, find_weights
from edgepack.methods.plan import LayerPlan, Plan
from edgepack.training.devices import from_first_process
from edgepack.util.errors import EdgepackError


def run(context: Context, options: DctOptions) -> Outcome:
    if context.budgets:
        raise EdgepackError(
            f"--method dct shrinks the file and leaves the layers' shapes, so it cannot keep "
            f"--{context.budgets[0].name}; give --ratio. For both, compress with lowrank or basis, "
            "then pack the result"
        )
    if bool(options.ratio) == bool(context.plan):
        fault = (
            "--ratio and --plan contradict each other" if context.plan else "nothing says how far to compress"
        )
        raise EdgepackError(f"{fault}; give --ratio (such as 10, for a tenth of the size) or --plan")
    weights, reasons = find_weights(context.model, context.layers)
    steps = _steps_of(context.plan, context, weights) if context.plan else {}
    if context.plan:
        reasons |= {weight.layer.name: "dense in the plan" for weight in weights}
        weights = list(steps)
    if not weights:
        raise EdgepackError(
            f"{context.model.name} has no weight to pack ({'; '.join(dict.fromkeys(reasons.values()))}); "
            "leave some convolution or dense layer in"
        )
    original = context.model.module
    centres = cluster({w: w.coefficients(original) for w in weights}, options.centres, context.recipe.seed)
    # Machines may cluster differently, and all have to train around the same centres.
    shared = from_first_process([centres.get(weight) for weight in weights])
    centres = {weight: own for weight, own in zip(weights, shared, strict=True) if own}
    if options.ratio:
        require_reachable(context, weights, centres, options.ratio)

    def pack(module: nn.Module, masks: Mapping[Weight, Tensor]) -> tuple[nn.Module, Packing]:
        packer = Packer(context, options, module, weights, centres, masks)
        packing = packer.at_ratio(options.ratio) if options.ratio else packer.at_steps(steps)
        return packer.build(packing), packing

    module, packing = pack(original, {})
    if context.recipe.epochs:
        training = MaskedTraining(packing)
        context.finetune(module, training, asdict(options) | {"steps": list(steps.values())})
        module, packing = pack(module, training.masks())
    ratio = float_bytes(context) / file_bytes(context, packing)
    return Outcome(module, _describe(context, packing, reasons, ratio), label=f"dct{ratio:.0f}x")


def _steps_of(plan: Plan, context: Context, weights: Sequence[Weight]) -> dict[Weight, float]:
    """Check a plan against the model. Weights that it does not list stay float32."""
    by_name, steps = {weight.name: weight for weight in weights}, {}
    excluded = {layer.name for layer in context.layers if layer.obstacle == "excluded"}
    for entry in plan.layers:
        if entry.form == "dense" or excluded & {entry.name, entry.name.rpartition(".")[0]}:
            continue
        if entry.name not in by_name:
            raise EdgepackError(
                f"the plan packs {entry.name!r}, and this model has no such weight; make it anew"
            )
        if entry.form != "dct" or entry.step is None:
            raise EdgepackError(f"{entry.name}: give the plan the form dct with a step, or the form dense")
        steps[by_name[entry.name]] = entry.step
    return steps


def _describe(context: Context, packing: Packing, reasons: Mapping[str, str], ratio: float) -> Plan:
    """A row a packed tensor. A layer's MACs and weights, which packing leaves, stand in its first."""
    rows = []
    for layer in context.layers:
        own = [
            LayerPlan(
                name=weight.name,
                form="dct",
                rank=None,
                step=packed.step,
                density=int(packed.levels.count_nonzero()) / packed.levels.numel(),
                bytes=len(packed.streams()[0]),
            )
            for weight, packed in packing.items()
            if weight.layer is layer
        ] or [LayerPlan(name=layer.name, form="dense", rank=None, reason=reasons[layer.name])]
        costs = dict.fromkeys(("macs_before", "macs_after"), layer.macs)
        costs |= dict.fromkeys(("weights_before", "weights_after"), layer.weights)
        rows += [own[0].model_copy(update=costs), *own[1:]]
    kept = sum(int(packed.levels.count_nonzero()) for packed in packing.values())
    density = kept / sum(packed.levels.numel() for packed in packing.values())
    summary = (
        f"The file is {ratio:.2f} times smaller than the "
        f"{float_bytes(context):,} bytes of float32 parameters. Coded weights take "
        f"{sum(row.bytes or 0 for row in rows):,} bytes of it; {density:.1%} of their levels are not zero."
    )
    return Plan(method="dct", model=context.model.name, layers=tuple(rows), notes=(summary,))
