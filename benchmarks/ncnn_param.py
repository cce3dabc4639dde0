"""The layers of an ncnn .param file, and the fusions that pnnx leaves undone when it reads ONNX."""

from dataclasses import dataclass

CONVOLUTIONS = ("Convolution", "ConvolutionDepthWise")
_MAGIC = "7767517"


@dataclass(eq=False)
class Line:
    kind: str
    name: str
    inputs: list[str]
    outputs: list[str]
    options: dict[str, str]

    def __str__(self) -> str:
        options = [f"{key}={value}" for key, value in self.options.items()]
        counts = f"{len(self.inputs)} {len(self.outputs)}"
        return " ".join([self.kind, self.name, counts, *self.inputs, *self.outputs, *options])


def parse(param: str) -> list[Line]:
    lines = []
    for text in param.splitlines()[2:]:
        kind, name, inputs, outputs, *fields = text.split()
        first, end = int(inputs), int(inputs) + int(outputs)
        options = dict(field.split("=") for field in fields[end:])
        lines.append(Line(kind, name, fields[:first], fields[first:end], options))
    return lines


def text_of(lines: list[Line]) -> str:
    counts = f"{len(lines)} {sum(len(line.outputs) for line in lines)}"
    return "\n".join([_MAGIC, counts, *map(str, lines), ""])


def fused(lines: list[Line]) -> list[Line]:
    """With each SiLU as one layer, and each hardswish inside its convolution, as `ncnnoptimize` puts it."""
    makers = {name: line for line in lines for name in line.outputs}
    for line in list(lines):
        first, *others = [makers[name] for name in line.inputs] or [line]
        if line.kind == "HardSwish" and first.kind in CONVOLUTIONS and "9" not in first.options:
            first.options |= {"9": "6", "-23310": f"2,{line.options['0']},{line.options['1']}"}
            first.outputs = line.outputs
            lines.remove(line)
        elif line.kind == "BinaryOp" and line.options.get("0") == "2" and others:
            gate = others[0]
            if gate.kind == "Sigmoid" and first.outputs == [line.inputs[0], *gate.inputs]:
                line.kind, line.inputs, line.options = "Swish", first.inputs, {}
                lines.remove(first)
                lines.remove(gate)
    return lines
