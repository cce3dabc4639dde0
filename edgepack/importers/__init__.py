"""Import a PyTorch module, a .pt2 file or an .onnx file as a graph."""
