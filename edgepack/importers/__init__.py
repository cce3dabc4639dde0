"""From a PyTorch module, a .pt2 or an .onnx file to a graph."""
