"""ResNet-50 and MobileNetV2, in Flax."""

import functools

import flax.linen as nn
import jax

from benchmarks import data
from benchmarks.stock import resnet
from benchmarks.timing import JaxStep

IMAGES, CLASSES, DTYPE = (64, 224, 224, 3), 1000, "bfloat16"


def normed_conv(
    x: jax.Array, width: int, window: int, stride: int = 1, groups: int = 1
) -> jax.Array:
    options = {"padding": window // 2, "feature_group_count": groups, "dtype": DTYPE}
    return resnet.Norm(dtype=DTYPE)(resnet.Conv(width, (window, window), stride, **options)(x))


class ResNet50(nn.Module):
    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        x = nn.max_pool(nn.relu(normed_conv(images, 64, 7, 2)), (3, 3), (2, 2), "SAME")
        for width, blocks, first_stride in ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)):
            for block in range(blocks):
                stride = 1 if block else first_stride
                y = nn.relu(normed_conv(x, width, 1))
                y = normed_conv(nn.relu(normed_conv(y, width, 3, stride)), 4 * width, 1)
                x = nn.relu(y + (x if block else normed_conv(x, 4 * width, 1, stride)))
        return nn.Dense(CLASSES)(x.mean((1, 2)))


class MobileNetV2(nn.Module):
    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        x = nn.relu6(normed_conv(images, 32, 3, 2))
        x = normed_conv(nn.relu6(normed_conv(x, 32, 3, groups=32)), 16, 1)
        stages = (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)
        for width, blocks, first_stride in stages:
            for block in range(blocks):
                wide = 6 * x.shape[-1]
                y = nn.relu6(normed_conv(x, wide, 1))
                y = nn.relu6(normed_conv(y, wide, 3, 1 if block else first_stride, groups=wide))
                y = normed_conv(y, width, 1)
                x = x + y if block else y
        return nn.Dense(CLASSES)(nn.relu6(normed_conv(x, 1280, 1)).mean((1, 2)))


MODELS = {"resnet-50": ResNet50(), "mobilenet-v2": MobileNetV2()}


def _step(model: nn.Module, accelerate: bool) -> JaxStep:
    return resnet.classifier_step(model, data.normal(IMAGES, DTYPE), accelerate)


resnet_step, mobilenet_step = (functools.partial(_step, model) for model in MODELS.values())
