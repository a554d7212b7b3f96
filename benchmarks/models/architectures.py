"""Real architectures as PyTorch modules. Three have pretrained weights; the rest are random."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.models.vae import sd_vae_decoder
from benchmarks.models.yolo import YoloV8n

Example = tuple[nn.Module, Tensor]  # a module and its input


def build(name: str) -> Example:
    """The module is in evaluation mode, and is the same on every call."""
    torch.manual_seed(0)
    module, x = _EXAMPLES[name]()
    return module.eval(), x


def seeded(name: str, batch: int) -> Example:
    """ "resnet50" or "minilm" with random weights, for a machine that cannot download them."""
    torch.manual_seed(0)
    if name == "resnet50":
        module = _calibrated(_classifier("ResNet"), _noise(1, 3, 224, 224))[0]
        return module.eval(), _noise(batch, 3, 224, 224)
    sizes = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
    encoder = _transformers("BertModel")(_transformers("BertConfig")(**sizes))
    return _OneOutput(encoder, "last_hidden_state").eval(), torch.randint(20000, (batch, 128))


class _OneOutput(nn.Module):
    """A transformers model, as a module from one tensor to one tensor."""

    def __init__(self, model: nn.Module, field: str = "logits") -> None:
        super().__init__()
        self.model = model
        self.field = field

    def forward(self, x: Tensor) -> Any:
        return getattr(self.model(x), self.field)


def _transformers(name: str) -> Any:
    return getattr(import_module("transformers"), name)


def _pretrained(kind: str, repository: str, field: str = "logits") -> nn.Module:
    return _OneOutput(_transformers(kind).from_pretrained(repository), field)


def _classifier(family: str, num_labels: int = 1000, **options: Any) -> _OneOutput:
    config = _transformers(f"{family}Config")(num_labels=num_labels, **options)
    return _OneOutput(_transformers(f"{family}ForImageClassification")(config))


def _monai(name: str, **options: Any) -> nn.Module:
    return getattr(import_module("monai.networks.nets"), name)(**options)


def _photo(side: int = 224) -> Tensor:
    from skimage import data, transform

    pixels = torch.tensor(transform.resize(data.chelsea(), (side, side)), dtype=torch.float32)
    return ((pixels - 0.45) / 0.225).permute(2, 0, 1)[None].contiguous()


def _noise(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


def _calibrated(module: nn.Module, x: Tensor) -> Example:
    """Gives random weights real batch-norm statistics, so that results neither vanish nor grow."""
    for part in module.modules():
        if isinstance(part, nn.BatchNorm2d):
            part.momentum = 1.0
            nn.init.ones_(part.weight)
    with torch.no_grad():
        module.train()(torch.cat([x, _noise(*x.shape)]))
    return module, x


def _efficientnet_b0() -> Example:
    module = _classifier(
        "EfficientNet",
        image_size=224,
        width_coefficient=1.0,
        depth_coefficient=1.0,
        hidden_dim=1280,
        dropout_rate=0.0,
        drop_connect_rate=0.0,
    )
    module.model.efficientnet.pooler = nn.AdaptiveAvgPool2d(1)  # OpenVINO refuses AvgPool2d(1280)
    return _calibrated(module, _photo())


def _minilm() -> Example:
    module = _pretrained("AutoModel", "sentence-transformers/all-MiniLM-L6-v2", "last_hidden_state")
    return module, torch.randint(1000, 20000, (1, 128), generator=torch.Generator().manual_seed(1))


def _dynunet3d() -> Example:
    module = _monai(
        "DynUNet",
        spatial_dims=3,
        in_channels=1,
        out_channels=3,
        kernel_size=[3] * 4,
        strides=[1, 2, 2, 2],
        upsample_kernel_size=[2] * 3,
    )
    return module, _noise(1, 1, 64, 64, 64)


def _resnet18() -> Example:
    widths = [64, 128, 256, 512]
    module = _classifier("ResNet", 10, layer_type="basic", depths=[2] * 4, hidden_sizes=widths)
    return module, _noise(8, 3, 224, 224)


_EXAMPLES: dict[str, Callable[[], Example]] = {
    "resnet50": lambda: (
        _pretrained("ResNetForImageClassification", "microsoft/resnet-50"),
        _photo(),
    ),
    "mobilenetv2": lambda: _calibrated(_classifier("MobileNetV2"), _photo()),
    "efficientnet_b0": _efficientnet_b0,
    "convnext_t": lambda: (_classifier("ConvNext", layer_scale_init_value=0.5), _photo()),
    "yolov8n": lambda: _calibrated(YoloV8n(), _photo(640)),
    "vit_b": lambda: (
        _pretrained("ViTForImageClassification", "google/vit-base-patch16-224"),
        _photo(),
    ),
    "minilm": _minilm,
    "dynunet3d": _dynunet3d,
    "sd_vae": lambda: (sd_vae_decoder(), _noise(1, 4, 16, 16)),
    "resnet18": _resnet18,
    "unet2d": lambda: (
        _monai("BasicUNet", spatial_dims=2, in_channels=3, out_channels=2),
        _noise(4, 3, 128, 128),
    ),
}
