workloads:
  mm: {op: matmul, m: 8, n: 16, k: 8}
  double: {python: "kernels.py:double"}
