"""Names that are not yet taken, for values, tensors and layers."""

from collections.abc import Sequence


class Names:
    """This hands out `name`, then `name_1`, `name_2` and so on."""

    def __init__(self, taken: Sequence[str] | set[str] = ()) -> None:
        self.taken = set(taken)
        self._counts: dict[str, int] = {}

    def new(self, wanted: str) -> str:
        name = wanted
        while name in self.taken:
            self._counts[wanted] = self._counts.get(wanted, 0) + 1
            name = f"{wanted}_{self._counts[wanted]}"
        self.taken.add(name)
        return name


class LayerNames(Names):
    """This names operators by the paths of the modules that ran. One without children lends them its path."""

    def __init__(self, paths: set[str]) -> None:
        self.parents = {""} | {path[:i] for path in paths for i, c in enumerate(path) if c == "."}
        super().__init__(paths | self.parents)

    def of(self, path: str, operator: str) -> str:
        return self.new(f"{path}.{operator}" if path else operator) if path in self.parents else path
