"""The models of `fit_models.py` as a user of plain PyTorch would write them. They return logits."""

from collections.abc import Callable

import torch
from torch import nn


class _Residual(nn.Module):
    def __init__(self, body: nn.Module, shortcut: nn.Module | None = None) -> None:
        super().__init__()
        self.body = body
        self.shortcut = shortcut or nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.shortcut(x) + self.body(x)


class _Function(nn.Module):
    def __init__(self, function: Callable[..., torch.Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.function(x)


def _normed(given: int, made: int, size: int, stride: int = 1, groups: int = 1) -> list[nn.Module]:
    convolution = nn.Conv2d(given, made, size, stride, size // 2, groups=groups, bias=False)
    return [convolution, nn.BatchNorm2d(made)]


def _pooled(width: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10)]


def _transformer(width: int, blocks: int) -> nn.Module:
    stack = nn.Sequential(nn.Embedding(1000, width))
    for _ in range(blocks):
        block = nn.TransformerEncoderLayer(
            width, 8, 4 * width, 0.1, "gelu", batch_first=True, norm_first=True
        )
        # The Keras model has no dropout in these two places.
        block.dropout.p = 0.0
        block.dropout1.p = 0.0
        stack.append(block)
    return nn.Sequential(stack, _Function(lambda x: x.mean(1)), nn.Linear(width, 10))


def _lstm(width: int, _blocks: int) -> nn.Module:
    units = width // 2
    lstm = nn.LSTM(units, units, 2, batch_first=True)
    last = _Function(lambda result: result[0][:, -1])
    # Given float32, a CPU that lacks the 16-bit format would choose a kernel that it cannot run.
    narrowed = _Function(lambda x: x.to(torch.get_autocast_dtype(x.device.type)))
    return nn.Sequential(nn.Embedding(1000, units), narrowed, lstm, last, nn.Linear(units, 10))


def _resnet(_width: int, _blocks: int) -> nn.Module:
    stack = [*_normed(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)]
    given = 64
    for inner, count, first_stride in (64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2):
        for stride in [first_stride] + [1] * (count - 1):
            body = [*_normed(given, inner, 1, stride), nn.ReLU(True)]
            body += [*_normed(inner, inner, 3), nn.ReLU(True), *_normed(inner, 4 * inner, 1)]
            is_same = given == 4 * inner
            shortcut = None if is_same else nn.Sequential(*_normed(given, 4 * inner, 1, stride))
            stack += [_Residual(nn.Sequential(*body), shortcut), nn.ReLU(True)]
            given = 4 * inner
    return nn.Sequential(*stack, *_pooled(given))


def _mobilenet(_width: int, _blocks: int) -> nn.Module:
    stack = [*_normed(3, 32, 3, 2), nn.ReLU6(), *_normed(32, 32, 3, 1, 32), nn.ReLU6()]
    stack += _normed(32, 16, 1)
    given = 16
    stages = (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)
    for made, count, first_stride in stages:
        for stride in [first_stride] + [1] * (count - 1):
            inner = 6 * given
            body = [*_normed(given, inner, 1), nn.ReLU6(), *_normed(inner, inner, 3, stride, inner)]
            block = nn.Sequential(*body, nn.ReLU6(), *_normed(inner, made, 1))
            stack.append(_Residual(block) if given == made else block)
            given = made
    return nn.Sequential(*stack, *_normed(given, 1280, 1), nn.ReLU6(), *_pooled(1280))


class _Level(nn.Module):
    """One level of a U-Net, which encloses the coarser levels."""

    def __init__(self, given: int, width: int, coarser: nn.Module) -> None:
        super().__init__()
        self.down = _u_net_stage(given, width)
        self.coarser = nn.Sequential(nn.AvgPool2d(2), coarser, nn.Upsample(scale_factor=2))
        self.up = _u_net_stage(3 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.down(x)
        return self.up(torch.cat([self.coarser(x), x], 1))


def _u_net_stage(given: int, width: int) -> nn.Module:
    stack = nn.Sequential()
    for channels in given, width:
        stack.extend([nn.Conv2d(channels, width, 3, 1, 1), nn.GroupNorm(8, width), nn.SiLU()])
    return stack


def _u_net(_width: int, _blocks: int) -> nn.Module:
    return nn.Sequential(_Level(3, 32, _Level(32, 64, _u_net_stage(64, 128))), *_pooled(32))


class _LayerScale(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.full((width,), 1e-6))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * self.scale


def _convnext(_width: int, _blocks: int) -> nn.Module:
    def by_pixel(*modules: nn.Module) -> nn.Module:
        last = _Function(lambda x: x.movedim(1, -1))
        second = _Function(lambda x: x.movedim(-1, 1))
        return nn.Sequential(last, *modules, second)

    stack = [nn.Conv2d(3, 96, 4, 4), by_pixel(nn.LayerNorm(96))]
    for width, count in (96, 3), (192, 3), (384, 9), (768, 3):
        if width > 96:
            stack += [by_pixel(nn.LayerNorm(width // 2)), nn.Conv2d(width // 2, width, 2, 2)]
        for _ in range(count):
            wide = nn.Linear(width, 4 * width)
            narrow = nn.Linear(4 * width, width)
            mixing = by_pixel(nn.LayerNorm(width), wide, nn.GELU(), narrow, _LayerScale(width))
            spatial = nn.Conv2d(width, width, 7, 1, 3, groups=width)
            stack.append(_Residual(nn.Sequential(spatial, mixing)))
    return nn.Sequential(*stack, *_pooled(768))


# Each takes the width and the number of blocks of `fit_models.Size`.
MODELS: dict[str, Callable[[int, int], nn.Module]] = {
    "a transformer": _transformer,
    "ResNet50": _resnet,
    "MobileNetV2": _mobilenet,
    "a U-Net": _u_net,
    "an LSTM": _lstm,
    "ConvNeXt": _convnext,
}
