"""All that an import cannot take, gathered into one error."""

import re
from collections.abc import Sequence

from edgepack.util.errors import EdgepackError

_QUANTISING = re.compile(r"\S*([qQ]uantize|fake_quant|QLinear|QGemm|ConvInteger|MatMulInteger|MatMulNBits)")
_OTHER_QUANTISATION = (
    "It takes fixed 8-bit scales: ONNX from quantize_static, or a PyTorch module from prepare_qat.\n"
    "Or give the float model to `edgepack compress --method int8`."
)


def _reasons(reasons: dict[str, dict[str, None]]) -> str:
    def some(parts: Sequence[str], separator: str) -> str:
        return separator.join(parts[:3]) + (f" and {len(parts) - 3} more" if len(parts) > 3 else "")

    return some([f"{reason}: in {some(list(layers), ', ')}" for reason, layers in reasons.items()], ";")


class Refusals:
    def __init__(self) -> None:
        self._kinds: dict[str, dict[str, dict[str, None]]] = {}

    def add(self, refusal: str, layer: str) -> None:
        """Record a `refusal`, which is its kind and then, in brackets, any reason."""
        kind, bracket, reason = refusal.partition(" (")
        self._kinds.setdefault(kind, {}).setdefault(bracket + reason, {})[layer] = None

    def raise_any(self, source: str, cut: str) -> None:
        if kinds := list(filter(_QUANTISING.match, self._kinds)):
            lines = [f"  {kind}{_reasons(self._kinds[kind])}" for kind in kinds[:4]]
            heading = f"{source} is quantised in a way that edgepack cannot take:"
            raise EdgepackError("\n".join([heading, *lines, _OTHER_QUANTISATION]))
        if self._kinds:
            lines = [f"  {kind}{_reasons(reasons)}" for kind, reasons in self._kinds.items()]
            lines.append(
                "Change these layers, or leave them to your application. docs/models.md lists what works."
            )
            lines += [f"To end the model before them, add {cut}"] if cut else []
            raise EdgepackError("\n".join([f"{source} holds what edgepack cannot compile:", *lines]))
