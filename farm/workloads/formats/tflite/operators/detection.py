"""Non-maximum suppression, and the post-processing of SSD detectors. Rows past the count are zero."""

from __future__ import annotations

from typing import Any

import numpy as np

from farm.core.errors import Unsupported
from farm.workloads.formats.tflite import file
from farm.workloads.formats.tflite.graph import Size, Value, concat
from farm.workloads.formats.tflite.layer import Layer, Rule
from farm.workloads.formats.tflite.preparation import DETECTION

_EACH_CLASS = 100
"""This is the default of `detections_per_class`."""


def _selected(boxes: Value, scores: Value, most: Size, overlap: Value, least: Value) -> Value:
    """Return a row of item, class and box for each that is kept. `scores` are by class and box."""
    limits = (boxes.graph.vector([most]), overlap.reshape(1), least.reshape(1))
    kept = boxes.unsqueeze(0).op("NonMaxSuppression", scores.unsqueeze(0), *limits)
    kept.shape = (None, 3)
    return kept


def _filled(kept: Value, rows: Size) -> tuple[Value, Value]:
    """Return `kept` with zeros up to this many rows, and which rows are its own."""
    places, count = kept.graph.counting(rows), kept.size(0)
    spare = concat([kept, kept.like(np.zeros((1, 3), np.int64))], 0)
    return spare.take(places.op("Min", count)), places < count


def _count(is_used: Value) -> Value:
    return is_used.cast("int32").reduce("Sum", [0])


def _suppression(layer: Layer) -> list[Value]:
    scores, (most,), overlap = layer.real(1), layer.sizes(2), layer.real(3)
    if layer.optional(5) and any(layer.numbers(5)):
        raise Unsupported("it suppresses softly, which ONNX's operator cannot")
    if overlap.known is not None:  # This one also suppresses at the threshold itself.
        overlap = overlap.like(np.asarray(np.nextafter(overlap.known, np.float32(0))))
    rows, is_used = _filled(_selected(layer.real(), scores.unsqueeze(0), most, overlap, layer.real(4)), most)
    indices = rows.take(2, 1)
    chosen = [scores.take(indices).where(is_used, 0)] if layer.optional(5) else []
    return [indices, *chosen, _count(is_used)]


def _corners(encoded: Value, anchors: Value, options: dict[str, Any]) -> Value:
    def pair(x: Value, first: int) -> Value:
        return x.slice({1: (first, first + 2, 1)})

    scales = np.array([options[f"{name}_scale"] for name in "yxhw"], np.float32)
    centres = pair(encoded, 0) / scales[:2] * pair(anchors, 2) + pair(anchors, 0)
    halves = (pair(encoded, 2) / scales[2:]).op("Exp") * pair(anchors, 2) * 0.5
    return concat([centres - halves, centres + halves], 1)


def _postprocess(layer: Layer) -> list[Value]:
    options = file.custom_options(layer.operator)
    classes, most, each_box = (
        options[name] for name in ("num_classes", "max_detections", "max_classes_per_detection")
    )
    boxes = _corners(layer.real().squeeze(0), layer.stored(2).folded(), options)
    scores = layer.real(1).squeeze(0)
    scores = scores.slice({1: (scores.size(1) - classes, scores.size(1), 1)})  # The background comes first.
    # ONNX keeps only scores above its threshold, and this operator those that reach it.
    least = np.nextafter(np.float32(options["nms_score_threshold"]), np.float32(-np.inf))
    limits = boxes.like(options["nms_iou_threshold"]), boxes.like(np.asarray(least))
    if options.get("use_regular_nms"):
        each_class = options.get("detections_per_class", _EACH_CLASS)
        kept = _selected(boxes, scores.permute(1, 0), each_class, *limits)
        rows, is_used = _filled(kept, max(classes * each_class, most))
        found = scores.op("GatherND", rows.take([2, 1], 1)).where(is_used, -np.inf)
        found, order = found.ops("TopK", np.array([most]), count=2)
        rows, is_used = rows.take(order), is_used.take(order)
        kinds, count = rows.take(1, 1), _count(is_used)
        places = np.arange(most * each_box)
        spread, has_place = places.clip(max=most - 1), places < most
        found, kinds = found.take(spread), kinds.take(spread)
    else:
        rows, is_used = _filled(_selected(boxes, scores.reduce("Max", [1]).unsqueeze(0), most, *limits), most)
        best = scores.take(rows.take(2, 1)).ops("TopK", np.array([min(each_box, classes)]), count=2)
        spread, places = np.divmod(np.arange(most * each_box), each_box)
        found, kinds = (each.take(np.arange(each_box).clip(max=classes - 1), 1).reshape(-1) for each in best)
        has_place, count = places < classes, _count(is_used)
    is_used = is_used.take(spread).op("And", has_place)
    chosen = boxes.take(rows.take(2, 1).take(spread)).where(is_used.unsqueeze(1), 0)
    outputs = (chosen, kinds.where(is_used, 0), found.where(is_used, 0), count)
    return [each.unsqueeze(0) for each in outputs]


RULES: dict[str, Rule] = {
    "NON_MAX_SUPPRESSION_V4": _suppression,
    "NON_MAX_SUPPRESSION_V5": _suppression,
    DETECTION: _postprocess,
}
