devices:
  here: {local: true, workdir: "@LAB@/device", pool: pcs, labels: {rack: a}}
  generic: {local: true, workdir: "@LAB@/device", target: llvm -mtriple=x86_64-linux-gnu -mcpu=x86-64}
  absent: {ssh: "127.0.0.1:1"}
