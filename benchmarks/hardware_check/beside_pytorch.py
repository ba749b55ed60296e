"""Times the packed workloads beside PyTorch, whose CUDA operators are cuBLAS's and cuDNN's.

    python beside_pytorch.py sm_89

It needs PyTorch, and torchvision for the networks, but not the farm. The peer gets its best settings: cuDNN's
search, the faster memory layout, batch normalisation folded away, and a CUDA graph. float32 is timed without
TF32, which rounds factors to 10 bits and would not pass the farm's verification, and then with it.
"""

import json
import os
import platform
import statistics
import subprocess
import sys
import time
from importlib import util
from pathlib import Path

import torch

HERE = Path(__file__).parent
ROUNDS = 3
SECONDS = 0.5
OPERATOR_CALLS_A_GRAPH = 20


def farm_seconds(folder):
    done = subprocess.run([folder / "run", "--seconds", str(SECONDS)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{folder}: {done.stderr}")
    fields = dict(line.split(": ", 1) for line in done.stdout.splitlines() if ": " in line)
    return float(fields["median"].split()[0]) / 1e3


def peer_calls(spec, device):
    """A function for each memory layout."""
    place = {"dtype": getattr(torch, spec["dtype"]), "device": device}
    if spec.get("op") == "matmul":
        left, right = torch.rand(spec["m"], spec["k"], **place), torch.rand(spec["k"], spec["n"], **place)
        yield lambda: left @ right
        return
    for layout in (torch.contiguous_format, torch.channels_last):
        if "model" in spec:
            import torchvision
            from torch.fx.experimental.optimization import fuse

            module = fuse(torchvision.models.get_model(spec["model"]).eval())
            shape = (3, spec["image_size"], spec["image_size"])
        else:
            sizes = (spec[key] for key in ("in_channels", "out_channels", "kernel", "stride", "padding"))
            module = torch.nn.Conv2d(*sizes, spec["dilation"], spec["groups"], bias=False)
            shape = (spec["in_channels"], spec["height"], spec["width"])
        module = module.to(**place, memory_format=layout)
        image = torch.rand(spec["batch"], *shape, **place).to(memory_format=layout)
        yield lambda module=module, image=image: module(image)


def peer_seconds(call, device, calls):
    for _ in range(3):
        call()
    wait, batch = torch.cpu.synchronize, 1
    if device == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for _ in range(calls):
                call()
        call, wait, batch = graph.replay, torch.cuda.synchronize, 10
    samples, end = [], time.perf_counter() + 2 * SECONDS
    while not samples or time.perf_counter() < end:
        wait()
        start = time.perf_counter()
        for _ in range(batch):
            call()
        wait()
        samples.append((time.perf_counter() - start) / batch / (calls if device == "cuda" else 1))
    return statistics.median(samples[len(samples) // 2 :])  # The first half raises the clock.


def best_peer_seconds(spec, device, tf32):
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = tf32
    calls = 1 if "model" in spec else OPERATOR_CALLS_A_GRAPH
    return min(peer_seconds(call, device, calls) for call in peer_calls(spec, device))


@torch.inference_mode()
def main():
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    code = sys.argv[1]
    device = "cpu" if code == "cpu" else "cuda"
    os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
    torch.backends.cudnn.benchmark = True
    print(
        f"PyTorch {torch.__version__} on {torch.cuda.get_device_name() if device == 'cuda' else 'the CPU'}\n"
    )
    print("| Workload | Farm | PyTorch | Farm ÷ PyTorch | ÷ PyTorch with TF32 |\n|---|--:|--:|--:|--:|")
    for name, spec in json.loads((HERE / "workloads.json").read_text()).items():
        if "model" in spec and not util.find_spec("torchvision"):
            print(f"| {name} | | needs torchvision | | |")
            continue
        modes = (False, True) if device == "cuda" and spec["dtype"] == "float32" else (False,)
        rounds = [
            [farm_seconds(HERE / platform.machine() / code / name)]
            + [best_peer_seconds(spec, device, tf32) for tf32 in modes]
            for _ in range(ROUNDS)
        ]
        ours, *peers = map(statistics.median, zip(*rounds, strict=True))
        ratios = [f"{ours / peer:.2f}" for peer in peers] + [""] * (2 - len(peers))
        print(
            f"| {name} | {ours * 1e3:.4g} ms | {peers[0] * 1e3:.4g} ms | {' | '.join(ratios)} |", flush=True
        )


if __name__ == "__main__":
    main()
