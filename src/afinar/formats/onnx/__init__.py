"""ONNX: a graph's tensors, and the model that they make."""
