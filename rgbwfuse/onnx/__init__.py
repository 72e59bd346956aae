"""ONNX export, quantization, metadata and execution."""
