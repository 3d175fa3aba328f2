"""ConvNeXt (Liu et al., 2022), its V2 (Woo et al., 2023) and InceptionNeXt (Yu et al., 2024).

All are in their tiny size, and named as in timm.
"""

from __future__ import annotations

from collections.abc import Callable

import jittor as jt
from jittor import nn

WIDTHS, DEPTHS = (96, 192, 384, 768), (3, 3, 9, 3)
EPS = FIRST_GAMMA = 1e-6


class ChannelNorm(nn.LayerNorm):
    """LayerNorm over the channels of an NCHW map."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, EPS)

    def execute(self, x: jt.Var) -> jt.Var:
        return super().execute(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class ResponseNorm(jt.Module):
    """Global response normalisation, with the channels last."""

    def __init__(self, channels: int) -> None:
        self.weight, self.bias = jt.zeros(channels), jt.zeros(channels)

    def execute(self, x: jt.Var) -> jt.Var:
        sizes = x.sqr().sum([1, 2], keepdims=True).maximum(1e-30).sqrt()
        shares = sizes / (sizes.mean(3, keepdims=True) + EPS)
        return x * (1 + self.weight * shares) + self.bias


class Mlp(jt.Module):
    def __init__(self, fc1: jt.Module, grn: jt.Module, fc2: jt.Module) -> None:
        self.fc1, self.grn, self.fc2 = fc1, grn, fc2

    def execute(self, x: jt.Var) -> jt.Var:
        return self.fc2(self.grn(nn.gelu(self.fc1(x))))


class Block(jt.Module):
    """A ConvNeXt block. V2 has a response norm in place of V1's learned scale."""

    def __init__(self, width: int, v2: bool) -> None:
        self.conv_dw = nn.Conv(width, width, 7, padding=3, groups=width)
        self.norm = nn.LayerNorm(width, EPS)
        grn = ResponseNorm(4 * width) if v2 else nn.Identity()
        self.mlp = Mlp(nn.Linear(width, 4 * width), grn, nn.Linear(4 * width, width))
        self.gamma = None if v2 else jt.full([width], FIRST_GAMMA)

    def execute(self, x: jt.Var) -> jt.Var:
        y = self.mlp(self.norm(self.conv_dw(x).permute(0, 2, 3, 1)))
        return x + (y if self.gamma is None else y * self.gamma).permute(0, 3, 1, 2)


class InceptionMixer(jt.Module):
    """Applies a square, a wide and a tall depthwise filter, each to an eighth of the channels."""

    def __init__(self, width: int) -> None:
        part = width // 8
        self.dwconv_hw = nn.Conv(part, part, 3, padding=1, groups=part)
        self.dwconv_w = nn.Conv(part, part, (1, 11), padding=(0, 5), groups=part)
        self.dwconv_h = nn.Conv(part, part, (11, 1), padding=(5, 0), groups=part)

    def execute(self, x: jt.Var) -> jt.Var:
        part = x.shape[1] // 8
        kept, square, wide, tall = jt.split(x, [5 * part, part, part, part], 1)
        mixed = self.dwconv_hw(square), self.dwconv_w(wide), self.dwconv_h(tall)
        return jt.concat([kept, *mixed], 1)


class InceptionBlock(jt.Module):
    def __init__(self, width: int) -> None:
        inner = width * (3 if width == WIDTHS[-1] else 4)
        self.token_mixer, self.norm = InceptionMixer(width), nn.BatchNorm(width)
        self.mlp = Mlp(nn.Conv(width, inner, 1), nn.Identity(), nn.Conv(inner, width, 1))
        self.gamma = jt.full([width], FIRST_GAMMA)

    def execute(self, x: jt.Var) -> jt.Var:
        return x + self.mlp(self.norm(self.token_mixer(x))) * self.gamma.reshape([1, -1, 1, 1])


class Chain(jt.Module):
    """Named layers, applied in turn."""

    def __init__(self, **layers: jt.Module) -> None:
        self.__dict__.update(layers)
        self._order = tuple(layers)

    def execute(self, x: jt.Var) -> jt.Var:
        for name in self._order:
            x = getattr(self, name)(x)
        return x


class Network(jt.Module):
    """The stem, four stages and head that the three architectures share."""

    num_features = WIDTHS[-1]

    def __init__(
        self,
        channels: int,
        norm: Callable[[int], jt.Module],
        block: Callable[[int], jt.Module],
        head: jt.Module,
    ) -> None:
        self.stem = nn.Sequential(nn.Conv(channels, WIDTHS[0], 4, 4), norm(WIDTHS[0]))
        self.stages = nn.Sequential()
        for ins, width, depth in zip((0, *WIDTHS), WIDTHS, DEPTHS, strict=False):
            halve = nn.Sequential(norm(ins), nn.Conv(ins, width, 2, 2)) if ins else nn.Identity()
            blocks = nn.Sequential([block(width) for _ in range(depth)])
            self.stages.append(Chain(downsample=halve, blocks=blocks))
        self.head = head
        for layer in self.modules():
            if isinstance(layer, nn.Conv | nn.Linear):
                jt.init.gauss_(layer.weight, 0, 0.02)
                jt.init.zero_(layer.bias)

    def forward_features(self, x: jt.Var) -> jt.Var:
        return self.stages(self.stem(x))

    def execute(self, x: jt.Var) -> jt.Var:
        return self.head(self.forward_features(x).mean([2, 3]))


def tiny(classes: int, channels: int, v2: bool = False) -> Network:
    head = Chain(norm=nn.LayerNorm(WIDTHS[-1], EPS), fc=nn.Linear(WIDTHS[-1], classes))
    return Network(channels, ChannelNorm, lambda width: Block(width, v2), head)


def inception(classes: int, channels: int) -> Network:
    hidden = 3 * WIDTHS[-1]
    head = Chain(
        fc1=nn.Linear(WIDTHS[-1], hidden),
        act=nn.GELU(),
        norm=nn.LayerNorm(hidden, EPS),
        fc2=nn.Linear(hidden, classes),
    )
    return Network(channels, nn.BatchNorm, InceptionBlock, head)
