"""The models of the training rows. Each is built from either library's `nn` and its module of functions."""

from typing import Any


def mlp(nn: Any, functions: Any) -> Any:
    return nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10))


def cnn(nn: Any, functions: Any) -> Any:
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(3136, 128), nn.ReLU(), nn.Linear(128, 10)),
    )


def _sum_of(nn: Any, *branches: Any) -> Any:
    class Sum(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.left, self.right = branches

        def forward(self, x: Any) -> Any:
            return self.left(x) + self.right(x)

    return Sum()


def resnet18(nn: Any, functions: Any) -> Any:
    def conv(inputs: int, outputs: int, size: int, stride: int = 1) -> list[Any]:
        return [nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)]

    layers, widths = (
        [*conv(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)],
        [64, 64, 128, 128, 256, 256, 512, 512],
    )
    for before, width in zip([64, *widths], widths, strict=False):
        stride = width // before
        branch = nn.Sequential(*conv(before, width, 3, stride), nn.ReLU(True), *conv(width, width, 3))
        shortcut = nn.Sequential(*conv(before, width, 1, stride)) if stride > 1 else nn.Identity()
        layers += [_sum_of(nn, branch, shortcut), nn.ReLU(True)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000))


def gpt(nn: Any, functions: Any) -> Any:
    width, heads, words, length = 384, 6, 8192, 256

    class Embeddings(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.words, self.places = nn.Embedding(words, width), nn.Embedding(length, width)

        def forward(self, tokens: Any) -> Any:
            return self.words(tokens) + self.places.weight

    class Attention(nn.Module):
        def forward(self, x: Any) -> Any:
            x = x.reshape(len(x), length, 3 * heads, -1).swapaxes(1, 2)
            parts = functions.split(x, 3, 1) if hasattr(functions, "split") else x.chunk(3, 1)
            y = functions.scaled_dot_product_attention(*parts, is_causal=True)
            return y.swapaxes(1, 2).reshape(len(x), length, width)

    layers = [Embeddings()]
    for _ in range(6):
        for inner, middle, outer in (3 * width, Attention(), width), (4 * width, nn.GELU(), 4 * width):
            branch = nn.Sequential(
                nn.LayerNorm(width), nn.Linear(width, inner), middle, nn.Linear(outer, width)
            )
            layers.append(_sum_of(nn, nn.Identity(), branch))
    return nn.Sequential(*layers, nn.LayerNorm(width), nn.Linear(width, words, bias=False), nn.Flatten(0, 1))
