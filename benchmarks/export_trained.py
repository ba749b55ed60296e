"""Exports trained models with real samples, for `benchmarks.precision`.

    python -m benchmarks.export_trained FOLDER [NAME ...]

It needs torch, timm, transformers, onnxscript and scikit-image, but not the farm. It downloads the weights
from Hugging Face. The pictures are crops of scikit-image's photographs, and the text is Python's own help.
"""

import sys
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import timm
import torch
import transformers
from PIL import Image
from skimage import data

from benchmarks.export_models import Output

SAMPLES, SIDE, TOKENS = 32, 224, 128
FOR_PICTURES = {
    "resnet18": "resnet18.a1_in1k",
    "resnet50": "resnet50.a1_in1k",
    "mobilenet_v2": "mobilenetv2_100.ra_in1k",
    "efficientnet_b0": "efficientnet_b0.ra_in1k",
}
FOR_TEXT = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "distilbert": "distilbert/distilbert-base-uncased",
}


def pictures(name):
    model, generator = timm.create_model(name, pretrained=True), np.random.default_rng(0)
    photographs, crops = [data.astronaut(), data.chelsea(), data.coffee(), data.rocket()], []
    for number in range(SAMPLES):
        whole = photographs[number % len(photographs)]
        side = int(min(whole.shape[:2]) * generator.uniform(0.6, 1))
        top, left = (generator.integers(size - side + 1) for size in whole.shape[:2])
        crop = np.asarray(Image.fromarray(whole[top : top + side, left : left + side]).resize((SIDE, SIDE)))
        crops.append((crop / 255 - model.pretrained_cfg["mean"]) / model.pretrained_cfg["std"])
    return model, np.float32(crops).transpose(0, 3, 1, 2)[:, np.newaxis]


def text(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    passages = sorted(topics.values(), key=len, reverse=True)[:SAMPLES]
    tokens = tokenizer(passages, max_length=TOKENS, truncation=True, return_tensors="np")["input_ids"]
    model = transformers.AutoModel.from_pretrained(name, attn_implementation="eager")
    return Output(model, "last_hidden_state"), tokens[:, np.newaxis]


def main():
    folder, *names = sys.argv[1:]
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name in names or [*FOR_PICTURES, *FOR_TEXT]:
        model, samples = pictures(FOR_PICTURES[name]) if name in FOR_PICTURES else text(FOR_TEXT[name])
        example = (torch.from_numpy(samples[0].copy()),)
        torch.onnx.export(
            model.eval(), example, Path(folder, f"{name}.onnx"), input_names=["x"], verbose=False
        )
        np.savez(Path(folder, f"{name}.npz"), x=samples)


if __name__ == "__main__":
    main()
