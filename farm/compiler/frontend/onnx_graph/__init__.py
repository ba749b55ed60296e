"""Imports an ONNX model as one straight Relax function with fixed shapes. `importer.py` has the steps."""
