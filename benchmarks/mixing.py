"""Networks that resize, pool into bins and work on tokens, written in plain Jittor."""

import jittor as jt
from jittor import models, nn

CLASSES = 8


def unit(ins, outs, kernel=1, dilation=1):
    conv = nn.Conv(ins, outs, kernel, 1, kernel // 2 * dilation, dilation, bias=False)
    return nn.Sequential(conv, nn.BatchNorm(outs), nn.ReLU())


def resize(x, like):
    return nn.interpolate(x, size=like.shape[2:], mode="bilinear", align_corners=True)


class DeepLab(jt.Module):
    """ResNet-18 to stride 16, atrous and pooled branches, and a decoder back to every pixel."""

    def __init__(self):
        m = models.resnet18()
        self.early = nn.Sequential(m.conv1, m.bn1, m.relu, m.maxpool, m.layer1)
        self.late = nn.Sequential(m.layer2, m.layer3)
        self.atrous = nn.ModuleList([unit(256, 128), *(unit(256, 128, 3, d) for d in (6, 12, 18))])
        self.pooled = nn.ModuleList(
            [nn.Sequential(nn.AdaptiveAvgPool2d(bins), unit(256, 64)) for bins in (1, 3)]
        )
        self.project, self.skip = unit(640, 128), unit(64, 32)
        self.decode = nn.Sequential(unit(160, 128, 3), nn.Conv(128, CLASSES, 1))

    def execute(self, image):
        early = self.early(image)
        x = self.late(early)
        branches = [branch(x) for branch in self.atrous]
        branches += [resize(branch(x), x) for branch in self.pooled]
        x = resize(self.project(jt.concat(branches, 1)), early)
        return resize(self.decode(jt.concat([x, self.skip(early)], 1)), image)


class Block(jt.Module):
    """Attention in windows of 4 x 4, and a perceptron with a depthwise convolution inside."""

    def __init__(self, width):
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.project = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.bias = jt.zeros([width // 32, 16, 16])
        self.widen, self.narrow = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.mix = nn.Conv(4 * width, 4 * width, 3, 1, 1, groups=4 * width)

    def attend(self, t, h, w):
        b, _, c = t.shape
        t = t.view(b, h // 4, 4, w // 4, 4, c).permute(0, 1, 3, 2, 4, 5).reshape(-1, 16, c)
        q, k, v = self.qkv(t).reshape(-1, 16, 3, c // 32, 32).permute(2, 0, 3, 1, 4)
        weights = nn.softmax((q @ k.transpose(-2, -1)) * 32**-0.5 + self.bias, -1)
        t = self.project((weights @ v).transpose(1, 2).reshape(-1, 16, c))
        return t.view(b, h // 4, w // 4, 4, 4, c).permute(0, 1, 3, 2, 4, 5).reshape(b, h * w, c)

    def execute(self, t, h, w):
        t = t + self.attend(self.norm1(t), h, w)
        y = self.widen(self.norm2(t))
        y = self.mix(y.transpose(1, 2).reshape(t.shape[0], -1, h, w))
        return t + self.narrow(nn.gelu(y.flatten(2).transpose(1, 2)))


class Stage(jt.Module):
    def __init__(self, ins, width, stride):
        self.embed = nn.Conv(ins, width, 2 * stride - 1, stride, stride - 1)
        self.norm, self.block = nn.LayerNorm(width), Block(width)

    def execute(self, x):
        x = self.embed(x)
        b, _, h, w = x.shape
        t = self.block(self.norm(x.flatten(2).transpose(1, 2)), h, w)
        return t.reshape(b, h, w, -1).permute(0, 3, 1, 2)


def tokens():
    stages = Stage(3, 32, 4), Stage(32, 64, 2), Stage(64, 160, 2), Stage(160, 256, 2)
    return nn.Sequential(*stages, nn.Conv(256, CLASSES, 1))


NETWORKS = {"DeepLab-style": DeepLab, "token-style": tokens}
