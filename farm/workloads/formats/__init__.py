"""Model formats besides ONNX, each of which needs an optional package."""
