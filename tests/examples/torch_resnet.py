"""ResNet-50 and its preprocessing, step by step in PyTorch, with nothing folded or fused."""

import numpy as np
import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.torch import load_file


def pixels(path):
    photo = Image.open(path).convert("RGB")
    width, height = (side * 256 // min(photo.size) for side in photo.size)
    left, top = (width - 224) // 2, (height - 224) // 2
    photo = photo.resize((width, height), Image.Resampling.BICUBIC)
    crop = np.asarray(photo)[top : top + 224, left : left + 224] / 255
    normalised = (crop - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return normalised.transpose(2, 0, 1)[None].astype(np.float32)


def logits(pixels):
    weights = load_file(hf_hub_download("microsoft/resnet-50", "model.safetensors"))

    def layer(name, x, stride=1):
        w = weights[f"{name}.convolution.weight"]
        fields = "running_mean", "running_var", "weight", "bias"
        norm = (weights[f"{name}.normalization.{field}"] for field in fields)
        return F.batch_norm(F.conv2d(x, w, None, stride, w.shape[-1] // 2), *norm)

    x = layer("resnet.embedder.embedder", torch.from_numpy(pixels), 2).relu()
    x = F.max_pool2d(x, 3, 2, 1)
    for stage, depth in enumerate([3, 4, 6, 3]):
        for block in range(depth):
            name = f"resnet.encoder.stages.{stage}.layers.{block}"
            stride = 2 if stage > 0 and block == 0 else 1
            y = layer(f"{name}.layer.0", x).relu()
            y = layer(f"{name}.layer.1", y, stride).relu()
            skip = layer(f"{name}.shortcut", x, stride) if block == 0 else x
            x = (layer(f"{name}.layer.2", y) + skip).relu()
    x = F.linear(x.mean((2, 3)), weights["classifier.1.weight"], weights["classifier.1.bias"])
    return x[0].numpy()
