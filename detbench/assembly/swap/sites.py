"""Lists the built-in layers that can have a norm, with the names that a file may give them."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from detbench.modeling.backbone.deformable import DeformableConv
from detbench.modeling.backbone.fpn import FPN
from detbench.modeling.backbone.lean import LeanNeck
from detbench.modeling.backbone.resnet import ResidualBlock, Stem
from detbench.modeling.backbone.timm.body import TimmBody
from detbench.modeling.detector import GeneralizedRCNN
from detbench.modeling.roi_heads.box import ConvFCExtractor, TwoFCExtractor
from detbench.modeling.roi_heads.lean_box import LeanBoxHead
from detbench.modeling.roi_heads.tower import Tower


class Names(NamedTuple):
    layer: str  # of the convolution or linear layer
    norm: str | None


class Site(NamedTuple):
    """A layer, and the norm that follows it if there is one."""

    section: str  # of the config, whose NORM_FUNC chooses the norm
    names: Names  # in the model
    spellings: tuple[Names, ...]  # in a file; the first that fits counts
    caller: str  # the module whose output the norm gets: the layer, or a wrapper around it


def sites_of(model: GeneralizedRCNN) -> Iterator[Site]:
    """Yield each site under each of its names. A res5 that two heads share has two."""
    for path, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, Stem | ResidualBlock):
            yield from _sites_in_resnet(path, module)
        elif isinstance(module, TimmBody):
            for norm, conv in module.conv_before.items():
                names = Names(f"{path}.{conv}", f"{path}.{norm}")
                yield Site("RESNETS", names, (names,), names.layer)
        elif isinstance(module, FPN):
            for blocks in module.block_names:
                yield from (_site_of_block("FPN", path, module, name) for name in blocks)
        elif isinstance(module, TwoFCExtractor | Tower):
            section = "ROI_BOX_HEAD" if isinstance(module, TwoFCExtractor) else "ROI_MASK_HEAD"
            for name, _ in module.named_children():
                yield _site_of_block(section, path, module, name)
        elif isinstance(module, LeanNeck | LeanBoxHead):
            section = "FPN" if isinstance(module, LeanNeck) else "ROI_BOX_HEAD"
            for name in module.blocks:
                yield _site_of_block(section, f"{path}.blocks", module.blocks, name)
        elif isinstance(module, ConvFCExtractor):
            yield from _sites_in_xconvs(f"{path}.xconvs", module)


def _sites_in_resnet(path: str, block: nn.Module) -> Iterator[Site]:
    for name, child in block.named_children():
        if name == "downsample":
            caller = f"{path}.downsample.0"
            norm = f"{path}.downsample.1"
        elif name.startswith("conv"):
            caller = f"{path}.{name}"
            norm = f"{path}.{name.replace('conv', 'bn')}"
        else:
            continue
        names = Names(f"{caller}.conv" if isinstance(child, DeformableConv) else caller, norm)
        yield Site("RESNETS", names, (names,), caller)


def _site_of_block(section: str, parent_path: str, parent: nn.Module, name: str) -> Site:
    """Describe a bare layer, or a Sequential of a layer with a norm, a ReLU or both."""
    path = f"{parent_path}.{name}"
    with_norm = Names(f"{path}.0", f"{path}.1")
    with_relu = Names(f"{path}.0", None)
    bare = Names(path, None)
    block = parent.get_submodule(name)
    if not isinstance(block, nn.Sequential):
        names = bare
    elif isinstance(block[1], nn.ReLU):
        names = with_relu
    else:
        names = with_norm
    return Site(section, names, (with_norm, with_relu, bare), names.layer)


def _sites_in_xconvs(path: str, extractor: ConvFCExtractor) -> Iterator[Site]:
    """The convolutions, norms and ReLUs are numbered in one list."""
    num_convs = sum(isinstance(layer, nn.ReLU) for layer in extractor.xconvs)
    for index in range(num_convs):
        with_norm = Names(f"{path}.{3 * index}", f"{path}.{3 * index + 1}")
        bare = Names(f"{path}.{2 * index}", None)
        names = with_norm if extractor.has_norms else bare
        yield Site("ROI_BOX_HEAD", names, (with_norm, bare), names.layer)
