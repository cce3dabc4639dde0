"""Kernels that choose elements: the largest few, and the boxes that non-maximum suppression keeps."""

from dataclasses import dataclass
from math import inf, log

from tvm import tirx

from edgepack.hardware.core import Core
from edgepack.hardware.cost import Work
from edgepack.kernels.codegen.builder import Builder, Expr
from edgepack.kernels.codegen.kernel import Kernel, Launch


def _float(number: Expr) -> Expr:
    return tirx.const(number, "float32") if isinstance(number, int | float) else number.astype("float32")


@dataclass(frozen=True)
class TopIndices(Kernel):
    """This takes the top of `[outer, size, inner]` along the middle, keeping the best so far in order."""

    core: Core
    outer: int
    size: int
    inner: int
    count: int

    name = "top_indices"

    @property
    def launch(self) -> Launch:
        return Launch((self.outer * self.inner,), scratch_bytes=8 * self.count)

    @property
    def work(self) -> Work:
        lines, entering = self.outer * self.inner, self.count * (1 + log(self.size / self.count))
        instructions = lines * (7 * self.size + entering * (10 + 7 * self.count))
        return Work.streaming("pointwise", instructions, lines, 4 * lines * self.size, 4 * lines * self.count)

    def emit(self, b: Builder) -> None:
        source, target, kept = b.argument(0), b.argument(1), b.scratch()

        def keep(rank: Expr, value: Expr, index: Expr) -> None:
            b.store(kept + 2 * rank, value)
            b.store(kept + 2 * rank + 1, index)

        with b.loop(b.end, b.begin) as line:
            outer, inner = line // self.inner, line % self.inner
            with b.loop(self.size) as index:
                x = b.load(source + ((outer * self.size + index) * self.inner + inner), 1)
                x = b.let(tirx.Select(tirx.EQ(x, x), x, _float(inf)))  # NaN is the largest, as in PyTorch.
                with b.when(tirx.any(index < self.count, x > b.load(kept + 2 * (self.count - 1), 1))):
                    last = b.let(tirx.min(index, self.count - 1))
                    keep(last, x, _float(index))
                    with b.loop(last) as step:
                        above = last - 1 - step
                        value = b.load(kept + 2 * above, 1)
                        with b.when(x > value):
                            keep(above + 1, value, b.load(kept + 2 * above + 1, 1))
                            keep(above, x, _float(index))
            with b.loop(self.count) as rank:
                b.store(
                    target + ((outer * self.count + rank) * self.inner + inner),
                    b.load(kept + 2 * rank + 1, 1),
                )


@dataclass(frozen=True)
class Suppress(Kernel):
    """This calls the runtime's `ep_suppress` for each class of each picture, then joins their rows."""

    core: Core
    batch: int
    classes: int
    boxes: int
    count: int
    overlap: float
    threshold: float

    name = "suppress"

    @property
    def _lists(self) -> int:
        return self.batch * self.classes

    @property
    def _pitch(self) -> int:
        """Return the words of a list's scratch: its count of kept boxes, their indices, and its scores."""
        return 1 + self.count + self.boxes

    @property
    def launch(self) -> Launch:
        return Launch((self._lists, 1), shared_scratch=True, scratch_bytes=4 * self._lists * self._pitch)

    @property
    def work(self) -> Work:
        """Return the work for a scene in which each class keeps a box or none."""
        scores, rows = self._lists * self.boxes, self._lists * self.count
        return Work.streaming("pointwise", 12 * scores + 4 * rows, self._lists, 4 * scores, 12 * rows)

    def emit(self, b: Builder) -> None:
        boxes, scores, rows = map(b.argument, range(3))
        lists = b.pointer(b.scratch().address, "int32")
        with b.when(b.stage == 0), b.loop(b.end, b.begin) as task:
            own, copy = lists + task * self._pitch, b.scratch() + task * self._pitch + (1 + self.count)
            b.copy(scores + task * self.boxes, copy, self.boxes)
            b.fence()
            picture = boxes + task // self.classes * (4 * self.boxes)
            no_classes = tirx.reinterpret("handle", tirx.const(0, "uint64"))
            limits = self.boxes, _float(self.threshold), _float(self.overlap), self.count
            arguments = picture.address, copy.address, no_classes, *limits, (own + 1).address
            b.store(own, b.let(tirx.call_extern("int32", "ep_suppress", *arguments)))
        with b.when(b.stage == 1):
            with b.loop(3 * self._lists * self.count) as place:
                b.store(rows + place, _float(-1))
            written = b.register(tirx.const(0, b.begin.ty))
            with b.loop(self._lists) as task:
                own = lists + task * self._pitch
                with b.loop(b.load(own, 1).astype(b.begin.ty)) as rank:
                    row, box = rows + 3 * written.get(), b.load(own + rank + 1, 1)
                    for part, value in enumerate((task // self.classes, task % self.classes, box)):
                        b.store(row + part, _float(value))
                    written.set(written.get() + 1)
