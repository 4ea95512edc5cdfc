"""The VGG16 of SSD and PyramidBox, whose fully connected layers are subsampled into convolutions."""

from collections.abc import Sequence

from torch import Tensor, nn

from facetrain.core.errors import FacetrainError, get_first_line
from facetrain.models.layers import build_conv
from facetrain.models.necks.pyramidbox import L2Norm

STAGE_ENDS, STAGE_CHANNELS = (16, 23, 30), (256, 512, 512)  # conv3_3, conv4_3 and conv5_3 in torchvision's `features`
FC_WIDTH, FC6_DILATION, CONV4_NORM = 1024, 6, 20


class ReducedVGG(nn.Module):
    """VGG16 with fc6 and fc7 as convolutions, and an extra level for each of `extra_widths`.

    Args:
        atrous: SSD's form: pool5 has stride 1, fc6 is dilated, and the levels start with conv4_3, L2-normalized, and
            fc7. Otherwise PyramidBox's: pool5 has stride 2, and they start with conv3_3, conv4_3, conv5_3 and fc7.
        pretrained: Download torchvision's ImageNet weights, from which fc6 and fc7 are subsampled.
    """

    def __init__(self, extra_widths: Sequence[int], atrous: bool, pretrained: bool = False) -> None:
        from torchvision.models import vgg

        super().__init__()
        features, dilation = vgg.make_layers(vgg.cfgs["D"]), FC6_DILATION if atrous else 1
        fc6, fc7 = nn.Conv2d(512, FC_WIDTH, 3, padding=dilation, dilation=dilation), build_conv(FC_WIDTH, FC_WIDTH, 1)
        stages = [features[start:end] for start, end in zip((0, *STAGE_ENDS), STAGE_ENDS, strict=False)]
        stages.append(
            nn.Sequential(nn.MaxPool2d(3, 1, 1) if atrous else nn.MaxPool2d(2), fc6, nn.ReLU(), fc7, nn.ReLU())
        )
        for in_channels, width in zip([FC_WIDTH, *extra_widths], extra_widths, strict=False):
            reduce, downsample = build_conv(in_channels, width // 2, 1), nn.Conv2d(width // 2, width, 3, 2, 1)
            stages.append(nn.Sequential(reduce, nn.ReLU(), downsample, nn.ReLU()))
        self.stages = nn.ModuleList(stages)
        self.norm = L2Norm(512, CONV4_NORM) if atrous else None
        self.channels = [*((512,) if atrous else STAGE_CHANNELS), FC_WIDTH, *extra_widths]
        self.strides = [(8 if atrous else 4) * 2**index for index in range(len(self.channels))]
        for conv in self.modules():
            if isinstance(conv, nn.Conv2d):
                nn.init.kaiming_normal_(conv.weight)
        if pretrained:
            try:
                state = vgg.VGG16_Weights.DEFAULT.get_state_dict(progress=True, check_hash=True, weights_only=True)
            except (OSError, RuntimeError) as error:
                raise FacetrainError(f"cannot download VGG16's weights: {get_first_line(error)}") from error
            features.load_state_dict({key: state[f"features.{key}"] for key in features.state_dict()})
            fc6_weight = state["classifier.0.weight"].view(-1, 512, 7, 7)[::4, :, ::3, ::3]
            fc7_weight = state["classifier.3.weight"][::4, ::4, None, None]
            fc6.load_state_dict({"weight": fc6_weight, "bias": state["classifier.0.bias"][::4]})
            fc7.load_state_dict({"weight": fc7_weight, "bias": state["classifier.3.bias"][::4]})

    def forward(self, x: Tensor) -> list[Tensor]:
        levels = []
        for stage in self.stages:
            x = stage(x)
            levels.append(x)
        return [self.norm(levels[1]), *levels[3:]] if self.norm else levels
