"""A new method is a package and a row here. This module is free of torch, for the command line."""

from collections.abc import Iterable, Sequence
from dataclasses import Field, dataclass, fields

from edgepack.methods.binary.options import BinaryOptions
from edgepack.methods.core.options import Budgets, CalibratedOptions, Options, SearchOptions, flag
from edgepack.methods.dct.options import DctOptions
from edgepack.methods.factorise.options import BasisOptions, LowRankOptions
from edgepack.methods.int8.options import Int8Options
from edgepack.util.errors import EdgepackError

BUDGETS = tuple(budget.name for budget in fields(Budgets))


@dataclass(frozen=True)
class Method:
    name: str
    options: type[Options]
    run: str
    """This `module:function`, imported on first use, takes a `Context` and the options to an `Outcome`."""
    goals: tuple[tuple[str, ...], ...]
    """These budgets and fields of `options` may say how far to go, besides a plan. Only those of one group
    can be given together. A method that takes `latency` takes any `Budget` of a user's own."""
    unswept: tuple[str, ...] = ()
    """A sweep varies the goals of the first group, but for these."""
    needs_goal: bool = True
    trains: bool = False
    """The method trains even without `epochs`."""
    quantises: bool = False
    """The method comes after those that change a layer's shape, and takes weights stored in fewer bits."""
    packs: bool = False
    """The method comes after all others, and so alone takes a model that is packed already."""

    @property
    def goal_names(self) -> list[str]:
        return [goal for group in self.goals for goal in group]

    @property
    def swept(self) -> list[str]:
        return [goal for goal in self.goals[0] if goal not in self.unswept]

    def check_goals(self, given: Sequence[str]) -> None:
        """Check the `given` names of budgets, of goals among the options, and `plan`."""
        rivals: dict[tuple[str, ...], str] = {}
        remedy = either(map(flag, [*self.goal_names, "plan"]))
        for goal in given:
            kind = goal if goal in (*BUDGETS, *self.goal_names, "plan") else "latency"
            group = next((group for group in (*self.goals, ("plan",)) if kind in group), None)
            if group is None:
                able = either(method.name for method in METHODS.values() if kind in method.goal_names)
                fault = "search by time" if goal == "latency" else f"keep {flag(goal)}"
                raise EdgepackError(
                    f"--method {self.name} cannot {fault}; give {remedy}, or use --method {able}"
                    + (" and then pack the result" if self.packs else "")
                    + (". With --board alone you see the result's time" if goal == "latency" else "")
                )
            rivals.setdefault(group, flag(goal))
        if len(rivals) > 1:
            raise EdgepackError(f"{' and '.join(rivals.values())} contradict each other; give one of them")
        if not rivals and self.needs_goal:
            raise EdgepackError(f"nothing says how far to compress; give {remedy}")


METHODS = {
    method.name: method
    for method in (
        Method("lowrank", LowRankOptions, "edgepack.methods.factorise.lowrank:run", (BUDGETS, ("accuracy",))),
        Method("prune", SearchOptions, "edgepack.methods.prune.method:run", (BUDGETS, ("accuracy",))),
        Method(
            "basis",
            BasisOptions,
            "edgepack.methods.factorise.basis:run",
            (BUDGETS, ("accuracy",), ("basis_size",)),
        ),
        Method(
            "binary",
            BinaryOptions,
            "edgepack.methods.binary.method:run",
            (("prune", "flops", "params"), ("alpha",)),
            unswept=("flops", "params"),
            needs_goal=False,
            trains=True,
        ),
        Method(
            "int8",
            Int8Options,
            "edgepack.methods.int8.method:run",
            (("layer_error",),),
            needs_goal=False,
            quantises=True,
        ),
        Method(
            "fp16",
            CalibratedOptions,
            "edgepack.methods.fp16.method:run",
            ((),),
            needs_goal=False,
            quantises=True,
        ),
        Method("dct", DctOptions, "edgepack.methods.dct.method:run", (("ratio",),), packs=True),
    )
}


def either(names: Iterable[str]) -> str:
    *others, last = names
    return f"{', '.join(others)} or {last}" if others else last


def find_method(name: str) -> Method:
    if name not in METHODS:
        raise EdgepackError(f"there is no method {name!r}; choose {either(METHODS)}")
    return METHODS[name]


def settings() -> dict[str, Field]:
    """Collect the budgets and every method's options. Methods share an option by inheriting it."""
    found: dict[str, Field] = {}
    kinds: list[type] = [Budgets, *(method.options for method in METHODS.values())]
    for kind in kinds:
        for declared in fields(kind):
            if found.setdefault(declared.name, declared) is not declared:
                raise TypeError(f"two methods declare {declared.name}; let both inherit it")
    return found


def swept_goals() -> dict[str, list[str]]:
    """Map each goal that a sweep can vary to the methods that it applies to."""
    found: dict[str, list[str]] = {}
    for method in METHODS.values():
        for goal in method.swept:
            found.setdefault(goal, []).append(method.name)
    return found
