"""ResNet-50 and BERT-base in plain PyTorch. Their weights are random, which changes nothing about their cost."""

import torch
from torch import Tensor, nn
from torch.nn import functional

VOCABULARY = 30522


class Normalise(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.mean = nn.Parameter(torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1))
        self.deviation = nn.Parameter(torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.deviation


def _convolution(inputs: int, outputs: int, size: int, stride: int = 1, gain: float = 1) -> nn.Sequential:
    convolution, norm = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)
    nn.init.kaiming_normal_(convolution.weight)
    nn.init.constant_(norm.weight, gain)
    return nn.Sequential(convolution, norm)


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        # A weak last layer keeps the values, and so their rounding errors, from growing with the depth.
        self.branch = nn.Sequential(
            *(_convolution(inputs, width, 1), nn.ReLU(inplace=True)),
            *(_convolution(width, width, 3, stride), nn.ReLU(inplace=True)),
            _convolution(width, 4 * width, 1, gain=0.2),
        )
        self.shortcut = nn.Identity() if inputs == 4 * width else _convolution(inputs, 4 * width, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.branch(x) + self.shortcut(x))


def resnet(width: int, depths: tuple[int, ...]) -> nn.Sequential:
    """Three stages: from pixels to normalised ones, to features, to scores. ResNet-50 is 64 and (3, 4, 6, 3)."""
    layers: list[nn.Module] = [_convolution(3, width, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    channels = width
    for stage, depth in enumerate(depths):
        for block in range(depth):
            layers.append(Bottleneck(channels, width << stage, 2 if stage and not block else 1))
            channels = 4 * width << stage
    features = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    return nn.Sequential(Normalise(), features, nn.Sequential(nn.Linear(channels, 1000), nn.LayerNorm(1000)))


class EncoderLayer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.project, self.merge = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.feed_forward = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        parts = self.project(x).view(x.size(0), x.size(1), 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(parts[0], parts[1], parts[2])
        x = self.first_norm(x + self.merge(attended.transpose(1, 2).flatten(2)))
        y: Tensor = self.second_norm(x + self.feed_forward(x))
        return y


class Bert(nn.Module):
    """From token ids to the first token's vector. BERT-base is 768 wide, with 12 heads and 12 layers."""

    def __init__(self, tokens: int, width: int, heads: int, depth: int) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(VOCABULARY, width), nn.Parameter(torch.randn(tokens, width))
        self.layers = nn.Sequential(nn.LayerNorm(width), *(EncoderLayer(width, heads) for _ in range(depth)))

    def forward(self, x: Tensor) -> Tensor:
        vectors: Tensor = self.layers(self.words(x) + self.places)
        return vectors[:, 0]
