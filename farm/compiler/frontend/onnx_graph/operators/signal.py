"""Fourier transforms, as products with a constant matrix. That suits the short frames of audio models."""

from __future__ import annotations

import numpy as np

from farm.compiler.frontend.onnx_graph.values import Node, Refused, Rule, Value, counting

_LONGEST = 4096


def _transformed(x: Value, length: int, is_inverse: bool, one_sided: bool) -> Value:
    """Along the axis before the last, which holds the real part and perhaps the imaginary one."""
    if length > _LONGEST:
        raise Refused(f"it is done as a matrix product, which is too large beyond {_LONGEST:,} points")
    given, parts = x.shape[-2:]
    # Row n is the transform of a 1 in the real or the imaginary part of point n.
    units = np.eye(given)[:, None] * np.array([1, 1j][:parts])[:, None]
    if is_inverse and one_sided:
        matrix = np.fft.irfft(units, length)[..., None]
    else:
        rows = (np.fft.ifft if is_inverse else np.fft.fft)(units, length)[
            ..., : length // 2 + 1 if one_sided else None
        ]
        matrix = np.stack([rows.real, rows.imag], -1)
    product = x.reshape(-1, given * parts) @ matrix.reshape(given * parts, -1).astype(x.dtype)
    return product.reshape(*x.shape[:-2], *matrix.shape[-2:])


def _dft(node: Node) -> Value:
    x: Value = node.inputs[0]
    axis = node.setting("axis", 2, 1 if node.opset < 20 else -2) % x.rank
    is_inverse, one_sided = bool(node.get("inverse")), bool(node.get("onesided"))
    length = node.setting(
        "dft_length", 1, 2 * (x.shape[axis] - 1) if is_inverse and one_sided else x.shape[axis]
    )
    return _transformed(x.move(axis, -2), np.asarray(length).item(), is_inverse, one_sided).move(-2, axis)


def _stft(node: Node) -> Value:
    x, _, window, _ = node.operands(4)
    x = x.reshape(*x.shape[:2], -1)
    step = np.asarray(node.setting("frame_step", 1)).item()
    length = window.size if window else np.asarray(node.setting("frame_length", 3, x.shape[1])).item()
    starts = counting(node.graph, (x.shape[1] - length) // step + 1) * step
    frames = x.take(starts.reshape(-1, 1) + np.arange(length), 1)
    return _transformed(
        frames * (window and window.reshape(-1, 1)), length, False, bool(node.get("onesided", 1))
    )


RULES: dict[str, Rule] = {"DFT": _dft, "STFT": _stft}
