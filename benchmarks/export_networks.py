"""Write the ONNX files of the standing list that nobody publishes as such.

    python -m benchmarks.export_networks FOLDER [--deeplab deeplabv3_mnv2_dm05_pascal_quant.tflite]

The four classifiers are timm's, with its ImageNet weights, and need the timm package. The segmenter is the
DeepLabV3 of google-coral/test_data, with its weights widened to float32. It ends at its 33x33 class scores.
"""

import io
import warnings
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
import torch.nn.functional as F
import typer
from torch import Tensor, nn

from benchmarks.compare import run
from benchmarks.peers import import_peer
from edgepack.models.timm_models import import_timm
from edgepack.util.errors import EdgepackError
from edgepack.util.files import write_atomic
from edgepack.util.progress import note

TIMM = {
    "efficientnet_b0": "efficientnet_b0.ra_in1k",
    "mobilenetv3_small": "mobilenetv3_small_100.lamb_in1k",
    "mobilenetv4": "mobilenetv4_conv_small.e2400_r224_in1k",
    "vit_tiny": "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
}


class DeepLab(nn.Module):
    """The operators of that file in float32, up to its last convolution."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        schema = import_peer("ai_edge_litert.schema_py_generated")
        self.file = schema.ModelT.InitFromPackedBuf(path.read_bytes())
        self.graph = self.file.subgraphs[0]
        names = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
        codes = [max(each.builtinCode, each.deprecatedBuiltinCode) for each in self.file.operatorCodes]
        self.steps = [(names[codes[each.opcodeIndex]], each) for each in self.graph.operators]
        while self.steps[-1][0] != "CONV_2D":
            self.steps.pop()

    def weights(self, index: int, dtype: str) -> Tensor:
        tensor = self.graph.tensors[index]
        stored = self.file.buffers[tensor.buffer].data.view(dtype).reshape(tensor.shape)
        steps = stored.astype(np.int64) - tensor.quantization.zeroPoint
        return torch.from_numpy((steps * tensor.quantization.scale).astype("f4"))

    def convolve(self, x: Tensor, operator: Any, depthwise: bool) -> Tensor:
        """Every map has an odd size, so the padding is the same on both sides."""
        options, output = operator.builtinOptions, self.graph.tensors[operator.outputs[0]].quantization
        weight = self.weights(operator.inputs[1], "u1").permute((3, 0, 1, 2) if depthwise else (0, 3, 1, 2))
        bias, dilation = self.weights(operator.inputs[2], "i4"), options.dilationHFactor
        padding, groups = int(weight.shape[-1]) // 2 * dilation, int(weight.shape[0]) if depthwise else 1
        y = F.conv2d(x, weight.contiguous(), bias, options.strideH, padding, dilation, groups)
        # The file leaves an activation to the range of the output.
        return y if output.zeroPoint[0] else F.relu6(y) if 255 * output.scale[0] < 6.01 else F.relu(y)

    def forward(self, x: Tensor) -> Tensor:
        values = {self.graph.inputs[0]: x}
        for name, operator in self.steps:
            x, *others = (values.get(index) for index in operator.inputs)
            match name:
                case "CONV_2D" | "DEPTHWISE_CONV_2D":
                    x = self.convolve(x, operator, name != "CONV_2D")
                case "ADD":
                    x = x + others[0]
                case "AVERAGE_POOL_2D":
                    x = F.adaptive_avg_pool2d(x, 1)
                case "RESIZE_BILINEAR":
                    size = self.graph.tensors[operator.outputs[0]].shape[1:3].tolist()
                    x = F.interpolate(x, size, mode="bilinear", align_corners=True)
                case "CONCATENATION":
                    x = torch.cat([x, *others], 1)
                case _ if name != "QUANTIZE":
                    raise EdgepackError(
                        f"this DeepLabV3 has the operator {name}; give the file that --help names"
                    )
            values[operator.outputs[0]] = x
        return x


def _export(module: nn.Module, side: int, path: Path) -> None:
    with warnings.catch_warnings(action="ignore"):
        names = {"input_names": ["images"], "output_names": ["scores"]}
        torch.onnx.export(
            module.eval(), (torch.zeros(1, 3, side, side),), file := io.BytesIO(), dynamo=False, **names
        )
    write_atomic(path, file.getvalue())
    note(f"Wrote {path}")


def main(
    folder: Path,
    deeplab: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="The .tflite file.")
    ] = None,
) -> None:
    """Export the networks that the folder lacks."""
    if deeplab and not (folder / "deeplabv3.onnx").exists():
        _export(DeepLab(deeplab), 513, folder / "deeplabv3.onnx")
    for name, source in TIMM.items():
        if not (path := folder / f"{name}.onnx").exists():
            _export(import_timm(source).create_model(source, pretrained=True), 224, path)


if __name__ == "__main__":
    run(main)
