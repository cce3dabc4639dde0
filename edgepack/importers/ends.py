"""End a graph at the model's outputs, or at the values that `--outputs` names."""

import difflib
import shlex
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from edgepack.graph.builder import Builder
from edgepack.graph.folding import fold_into_layers
from edgepack.graph.graph import Graph
from edgepack.graph.names import Names
from edgepack.graph.writer import Value
from edgepack.util.errors import EdgepackError

OutputNames = str | Sequence[str] | None
_MOST_SUGGESTED = 24


def parse_outputs(outputs: OutputNames) -> list[str]:
    if outputs is None:
        return []
    names = [name.strip() for name in outputs.split(",")] if isinstance(outputs, str) else outputs
    if not (isinstance(names, Sequence) and names and all(isinstance(name, str) and name for name in names)):
        raise EdgepackError(
            f"--outputs has {outputs!r}; give the names of layers or values, as in conv1,conv2"
        )
    return list(names)


class Ends:
    """This follows an import, to know each value's names and the last values that no refusal has touched."""

    def __init__(self, builder: Builder, wanted: Sequence[str]) -> None:
        self.builder, self.wanted = builder, wanted
        self.can_cut = True
        """It is false after a refusal that bears on the whole model."""
        self._named: dict[str, Any] = {}
        self._own: set[str] = set()
        self._uses: Counter[str] = Counter()
        self._frontier: dict[Value, None] = {}

    def name(self, name: str, content: Any, *, own: bool = False) -> None:
        """Record a value's `own` name, or a layer's: `name` is its last result, and `name#2` its second."""
        if own:
            self._named[name] = content
            self._own.add(name)
        else:
            self._uses[name] += 1
            self._named[name] = self._named[f"{name}#{self._uses[name]}"] = content

    def follow(self, read: Iterable[Any], results: Iterable[Any]) -> None:
        if not all(map(self.builder.is_sound, results)):
            self._reach(read)

    def _reach(self, contents: Iterable[Any]) -> None:
        for each in contents:
            if (
                isinstance(each, Value)
                and self.builder.is_sound(each)
                and each.name in self.builder.producers
            ):
                self._frontier[each] = None

    def finish(
        self, outputs: Sequence[Any], source: str, ports: tuple[Sequence[str], Sequence[str]]
    ) -> Graph:
        """Return the finished graph. `ports` has the names of the inputs and outputs, or none of them."""
        builder = self.builder
        self._reach(outputs)
        if self.wanted:
            outputs = [self._find(name, source) for name in self.wanted]
            if self.can_cut and all(map(builder.is_sound, outputs)):
                builder.forget_refusals()
        graph = builder.finish(list(map(builder.use, outputs)), source, self._suggestion())
        given = zip((graph.inputs, graph.outputs), (ports[0], self.wanted or ports[1]), strict=True)
        unique = Names()
        names = {old: unique.new(new) for olds, news in given for old, new in zip(olds, news, strict=False)}
        if self.wanted:
            read = [name for name in graph.inputs if graph.consumers[name]]
            graph = replace(graph, inputs=read or graph.inputs[:1]).live()
        # Only a layer that holds its batch norm and bias can give quantised values.
        quantised = any(node.op == "quantise" for node in graph.nodes)
        return _renamed(fold_into_layers(graph) if quantised else graph, names)

    def _find(self, name: str, source: str) -> Any:
        if name not in self._named:
            near = difflib.get_close_matches(name, [each for each in self._named if "#" not in each])
            remedy = (
                f"the nearest are {', '.join(near)}" if near else "`edgepack inspect --all` lists its layers"
            )
            raise EdgepackError(f"--outputs has {name!r}, which is no layer or value of {source}; {remedy}")
        return self._named[name]

    def _suggestion(self) -> str:
        found: dict[Value, str] = {}
        # The plainest name: the value's own, else one without a number.
        for name, content in sorted(self._named.items(), key=lambda e: (e[0] not in self._own, "#" in e[0])):
            if isinstance(content, Value) and name == name.strip() and "," not in name:
                found.setdefault(content, name)
        names = [found[value] for value in self._frontier if value in found]
        if not self.can_cut or not 0 < len(names) <= _MOST_SUGGESTED:
            return ""
        return f"--outputs {shlex.quote(','.join(names))}"


def _renamed(graph: Graph, wanted: dict[str, str]) -> Graph:
    if not wanted:
        return graph
    others = Names({*graph.shapes, *wanted.values()})
    names = {name: others.new(name) for name in wanted.values() if name in graph.shapes} | wanted

    def new(name: str) -> str:
        return names.get(name, name)

    return replace(
        graph,
        inputs=list(map(new, graph.inputs)),
        outputs=list(map(new, graph.outputs)),
        nodes=[replace(n, inputs=tuple(map(new, n.inputs)), output=new(n.output)) for n in graph.nodes],
        shapes={new(name): shape for name, shape in graph.shapes.items()},
    )
