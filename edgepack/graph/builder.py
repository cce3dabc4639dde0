"""The compound operations that importers share."""

from collections.abc import Callable, Sequence
from math import inf, prod
from typing import Any

from torch import Tensor

from edgepack.graph.vocabulary import Trait, Unsupported, having, is_short_row, require
from edgepack.graph.writer import MAX_NODES, Operand, Value, Writer
from edgepack.nn.integer import SCALES, QuantParams


class Builder(Writer):
    def quantise(self, x: Operand, qparams: QuantParams, as_rows: bool = False) -> Value:
        require(
            SCALES[0] <= qparams.scale <= SCALES[1],
            f"its scale is {qparams.scale:g}, and must be from 1e-18 to 1e18",
        )
        marks: dict[str, Any] = {"as_rows": True} if as_rows else {}
        return self.emit("quantise", x, scale=float(qparams.scale), zero=int(qparams.zero), **marks)

    def convolution(self, op: str, x: Operand, tensors: dict[str, Any], **attrs: Any) -> Value:
        """Emit a float convolution, which takes over the padding of a `pad` in front of it where it can."""
        x = self.value(x)
        pad = self.producers.get(x.name)
        if pad and pad.op == "pad" and x.ndim == 4 and attrs.get("padding_mode", "zeros") == "zeros":
            before, after, mode = pad.attrs["before"], pad.attrs["after"], pad.attrs["mode"]
            if not any(before[:2] + after[:2]):
                border = before[2:] + after[2:]
                if mode == "constant" and pad.attrs["value"] == 0:
                    attrs["padding"] = [a + b for a, b in zip(attrs["padding"], border, strict=True)]
                    (x,) = self.operands(pad)
                elif mode != "constant" and op == "conv2d" and before == after and not any(attrs["padding"]):
                    attrs.update(padding=border, padding_mode=mode)
                    (x,) = self.operands(pad)
        return self.emit(op, x, tensors=tensors, **attrs)

    def planar(self, x: Value, axes: int, apply: Callable[[Value], Value]) -> Value:
        """Apply a 2-D operator to an input with 1 or 2 spatial axes, with or without a batch axis."""
        require(axes in (1, 2), "only 1-D and 2-D forms are supported")
        added = ([0] if x.ndim == axes + 1 else []) + ([2] if axes == 1 else [])
        for axis in added:
            x = self.unsqueeze(x, axis)
        return self.squeeze(apply(x), added)

    def reshape(self, x: Operand, shape: Sequence[int]) -> Value:
        x = self.value(x)
        rest = max(1, prod(size for size in shape if size != -1))
        shape = tuple(prod(x.shape) // rest if size == -1 else size for size in shape)
        return x if shape == x.shape else self.emit("reshape", x, shape=shape)

    def expand(self, x: Operand, shape: Sequence[int]) -> Value:
        x = self.value(x)
        return x if tuple(shape) == x.shape else self.emit("expand", x, shape=shape)

    def squeeze(self, x: Value, axes: Sequence[int] | None) -> Value:
        chosen = range(x.ndim) if axes is None else [x.axis(axis) for axis in axes]
        return self.reshape(x, [size for i, size in enumerate(x.shape) if size != 1 or i not in chosen])

    def unsqueeze(self, x: Operand, axis: int) -> Value:
        x = self.value(x)
        axis %= x.ndim + 1
        return self.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))

    def permute(self, x: Value, axes: Sequence[int]) -> Value:
        axes = [x.axis(axis) for axis in axes]
        return x if axes == list(range(x.ndim)) else self.emit("permute", x, axes=axes)

    def transpose(self, x: Value, first: int, second: int) -> Value:
        axes = list(range(x.ndim))
        axes[first], axes[second] = axes[second], axes[first]
        return self.permute(x, axes)

    def slice(self, x: Value, axis: int, start: int | None, stop: int | None, step: int = 1) -> Value:
        """Emit `x[start:stop:step]` along an axis, by Python's rules."""
        axis = x.axis(axis)
        start, stop, step = slice(start, stop, step).indices(x.shape[axis])
        if step < 0:
            return self.take(x, axis, range(start, stop, step))
        if (start, stop, step) == (0, x.shape[axis], 1):
            return x
        return self.emit("slice", x, axis=axis, start=start, stop=stop, step=step)

    def select(self, x: Value, axis: int, index: int) -> Value:
        return self.squeeze(self.take(x, axis, [index]), [axis])

    def split(self, x: Value, axis: int, sizes: int | Sequence[int]) -> list[Value]:
        """Split x into pieces of the given sizes, or into pieces of one size and then what is left."""
        total = x.shape[x.axis(axis)]
        require(not isinstance(sizes, int) or total // max(sizes, 1) < MAX_NODES, "it has too many parts")
        pieces, start = [], 0
        for size in [sizes] * -(-total // sizes) if isinstance(sizes, int) else sizes:
            pieces.append(self.slice(x, axis, start, start + size))
            start += size
        return pieces

    def take(self, x: Value, axis: int, indices: Sequence[int]) -> Value:
        """Take the entries at fixed indices, with one slice for each evenly spaced stretch of them."""
        size = x.shape[x.axis(axis)]
        require(len(indices) < MAX_NODES and all(-size <= i < size for i in indices), "an index is too large")
        runs: list[list[int]] = []
        for index in (index % size for index in indices):
            run = runs[-1] if runs else [size]
            if index > run[-1] and (len(run) == 1 or index - run[-1] == run[1] - run[0]):
                run.append(index)
            else:
                runs.append([index])
        steps = [run[1] - run[0] if len(run) > 1 else 1 for run in runs]
        pieces = [self.slice(x, axis, run[0], run[-1] + 1, s) for run, s in zip(runs, steps, strict=True)]
        return self.concat(pieces, axis)

    def concat(self, parts: Sequence[Operand], axis: int) -> Value:
        values = [self.value(part) for part in parts if not isinstance(part, Tensor) or part.numel()]
        return values[0] if len(values) == 1 else self.emit("concat", *values, axis=values[0].axis(axis))

    def repeat(self, x: Value, counts: Sequence[int]) -> Value:
        x = self.reshape(x, (1,) * (len(counts) - x.ndim) + x.shape)
        for axis, count in enumerate(counts, x.ndim - len(counts)):
            require(count < MAX_NODES, "it repeats too often")
            x = self.concat([x] * count, axis)
        return x

    def pad(self, x: Value, before: Sequence[int], after: Sequence[int], mode: str, value: float) -> Value:
        """Pad each axis by its widths, of which a negative one crops."""
        for axis, (first, last) in enumerate(zip(before, after, strict=True)):
            x = self.slice(x, axis, max(-first, 0), x.shape[axis] + min(last, 0))
        before, after = [max(n, 0) for n in before], [max(n, 0) for n in after]
        if not any(before + after):
            return x
        return self.emit("pad", x, before=before, after=after, mode=mode, value=float(value))

    def reduce(self, op: str, x: Value, axes: Sequence[int] | int | None, keepdim: bool) -> Value:
        chosen = [axes] if isinstance(axes, int) else axes or range(x.ndim)
        return self.emit(op, x, axes=sorted(x.axis(axis) for axis in chosen), keepdim=bool(keepdim))

    def clamp(self, x: Operand, low: Operand | None, high: Operand | None) -> Value:
        x = self.value(x)
        if any(isinstance(n, Value) or (isinstance(n, Tensor) and n.numel() > 1) for n in (low, high)):
            x = x if low is None else self.emit("maximum", x, low)
            return x if high is None else self.emit("minimum", x, high)
        least, most = (None if n is None or isinstance(n, Value) else float(n) for n in (low, high))
        least, most = None if least == -inf else least, None if most == inf else most
        return x if least is None and most is None else self.emit("clamp", x, min=least, max=most)

    def scale(self, x: Operand, factor: float) -> Value:
        return self.value(x) if factor == 1 else self.emit("mul", x, factor)

    def power(self, x: Value, exponent: Operand) -> Value:
        if isinstance(exponent, Value) or (isinstance(exponent, Tensor) and exponent.numel() > 1):
            raise Unsupported("its exponent is not one fixed number")
        if exponent == 2:
            return self.emit("mul", x, x)
        return self.emit("sqrt", x) if exponent == 0.5 else self.emit("pow", x, exponent=float(exponent))

    def matmul(self, x: Operand, y: Operand, bias: Operand | None = None) -> Value:
        """Emit `x @ y + bias`, as a linear layer where y is a fixed matrix."""
        if isinstance(y, Tensor) and y.ndim == 2:
            fits = isinstance(bias, Tensor) and bias.shape == y.shape[1:]
            tensors = {"weight": self.derived(y, y.t()), "bias": bias if fits else None}
            product = self.emit("linear", x, tensors=tensors)
            bias = None if fits else bias
        else:
            x, y = self.value(x), self.value(y)
            rows = self.unsqueeze(x, 0) if x.ndim == 1 else x
            product = self.emit("matmul", rows, self.unsqueeze(y, 1) if y.ndim == 1 else y)
            product = self.squeeze(product, ([-2] if x.ndim == 1 else []) + ([-1] if y.ndim == 1 else []))
        return product if bias is None else self.emit("add", product, bias)

    def norm(self, x: Value, order: float, axes: Sequence[int] | None, keepdim: bool) -> Value:
        require(order in (1, 2), "only the 1-norm and the 2-norm are supported")
        if order == 1:
            return self.reduce("sum", self.emit("abs", x), axes, keepdim)
        return self.emit("sqrt", self.reduce("sum", self.emit("mul", x, x), axes, keepdim))

    def standardise(self, x: Value, axes: Sequence[int], eps: float) -> Value:
        centred = self.emit("sub", x, self.reduce("mean", x, axes, True))
        variance = self.reduce("mean", self.emit("mul", centred, centred), axes, True)
        # One division a group and a product an element: ARMv7's NEON cannot divide.
        return self.emit(
            "mul", centred, self.emit("div", 1, self.emit("sqrt", self.emit("add", variance, eps)))
        )

    def layer_norm(self, x: Value, axes: Sequence[int], eps: float) -> Value:
        if [x.axis(axis) for axis in axes] == [x.ndim - 1] and is_short_row(x.shape) and 0 <= eps <= 1:
            return self.emit("layer_norm", x, eps=float(eps))
        return self.standardise(x, axes, eps)

    def affine(
        self, x: Value, weight: Operand | None, bias: Operand | None, by_channel: bool = False
    ) -> Value:
        shape = (-1, *[1] * (x.ndim - 2))
        for op, term in (("mul", weight), ("add", bias)):
            if by_channel and isinstance(term, Tensor):
                term = self.derived(term, term.reshape(shape))
            elif by_channel and term is not None:
                term = self.reshape(term, shape)
            x = x if term is None else self.emit(op, x, term)
        return x

    def group_norm(
        self, x: Value, groups: int, weight: Operand | None, bias: Operand | None, eps: float
    ) -> Value:
        if groups == x.shape[1] and x.ndim > 2:
            return self.affine(self.standardise(x, range(2, x.ndim), eps), weight, bias, by_channel=True)
        grouped = self.standardise(self.reshape(x, (x.shape[0], groups, -1)), [2], eps)
        return self.affine(self.reshape(grouped, x.shape), weight, bias, by_channel=True)

    def prelu(self, x: Value, slope: Tensor) -> Value:
        """Emit a PReLU whose `slope` broadcasts against x."""
        aligned = (1,) * (x.ndim - slope.ndim) + tuple(slope.shape)
        if slope.numel() == 1 or aligned[1:2] == (slope.numel(),):
            return self.emit("prelu", x, tensors={"weight": self.derived(slope, slope.reshape(-1))})
        return self.emit("add", self.clamp(x, 0, None), self.emit("mul", self.clamp(x, None, 0), slope))

    def write_back(self, base: Value, view: Value, new: Value) -> Value:
        """Return `base` with `new` written over `view`, which reshapes, permutes and slices it."""
        while view != base:
            node = self.producers[view.name]
            require(node.op in having(Trait.VIEW), "it writes to a broadcast tensor")
            (view,) = self.operands(node)
            if node.op == "reshape":
                new = self.reshape(new, view.shape)
            elif node.op == "permute":
                new = self.permute(new, sorted(range(new.ndim), key=node.attrs["axes"].__getitem__))
            elif node.op == "slice":
                axis, size = node.attrs["axis"], view.shape[node.attrs["axis"]]
                places = range(node.attrs["start"], node.attrs["stop"], node.attrs["step"])
                if places.step > 1:
                    order = [size + places.index(i) if i in places else i for i in range(size)]
                    new = self.take(self.concat([view, new], axis), axis, order)
                else:
                    head = [self.slice(view, axis, 0, places.start)] if places.start else []
                    tail = [self.slice(view, axis, places.stop, size)] if places.stop < size else []
                    new = self.concat([*head, new, *tail], axis)
        return new
