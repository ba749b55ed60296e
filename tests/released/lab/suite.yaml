workloads:
  mm: {op: [matmul, dense], m: 8, n: 16, k: 8}
  conv: {op: conv2d, in_channels: 4, out_channels: 4, height: 6, width: 6}
  model: {onnx: relu.onnx, shapes: {n: 4}}
  double: {python: "kernels.py:double", reference: "kernels.py:twice"}
  wrong: {python: "kernels.py:double", reference: "kernels.py:thrice"}
