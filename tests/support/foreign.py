"""Writes ResNets as other libraries do. It shares no code with detbench's loaders."""

import io
import pickle
import struct
import tarfile
from collections import OrderedDict

import numpy as np
import torch
import torchvision
from torch import nn

MEAN, STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
CAFFE_MEAN = torch.tensor([102.9801, 115.9465, 122.7717])


def trained_looking(network):
    """Give each batch norm its own statistics, with a dead channel as real weights have."""
    for module in network.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.weight.data.uniform_(0.3, 0.8)
            module.bias.data.normal_(0, 0.2)
            module.running_mean.normal_(0, 0.2)
            module.running_var.uniform_(0.5, 2)
            module.running_var[0], module.weight.data[0] = 6e-45, 1e-3
            module.num_batches_tracked += 1000
    return network.eval()


def resnet(name="resnet50", **options):
    return trained_looking(torchvision.models.get_model(name, **options))


def c5(network, images, *, caffe=False):
    x = images.flip(-1) - CAFFE_MEAN if caffe else (images / 255 - MEAN) / STD
    return nn.Sequential(*list(network.children())[:-2])(x.permute(0, 3, 1, 2))


def move_strides_to_1x1(network):
    for block in network.modules():
        if isinstance(block, torchvision.models.resnet.Bottleneck):
            block.conv1.stride, block.conv2.stride = block.conv2.stride, block.conv1.stride
    return network


def caffe2_blobs(state):
    """Name a torchvision-style state dict as Caffe2 does, folding its statistics if it has any."""
    layers = [("conv1", "bn1", "conv1", "res_conv1" if "bn1.running_var" in state else "conv1")]
    for key in state:
        if key.startswith("layer") and state[key].dim() == 4:
            stage, block, name = key.removesuffix(".weight").split(".", 2)
            branch = {"conv1": "2a", "conv2": "2b", "conv3": "2c", "downsample.0": "1"}[name]
            norm = name.replace("conv", "bn").replace(".0", ".1")
            blob = f"res{int(stage[5]) + 1}_{block}_branch{branch}"
            layers.append((f"{stage}.{block}.{name}", f"{stage}.{block}.{norm}", blob, blob))
    blobs = {}
    for conv, norm, conv_blob, norm_blob in layers:
        scale, shift, kind = state[f"{norm}.weight"], state[f"{norm}.bias"], "gn"
        if f"{norm}.running_var" in state:
            scale = scale / (state[f"{norm}.running_var"] + 1e-5).sqrt()
            shift, kind = shift - state[f"{norm}.running_mean"] * scale, "bn"
        blobs |= {
            f"{conv_blob}_w": state[f"{conv}.weight"],
            f"{norm_blob}_{kind}_s": scale,
            f"{norm_blob}_{kind}_b": shift,
        }
    return {name: x.contiguous().numpy() for name, x in blobs.items()}


class Python2Pickler(pickle._Pickler):
    """Writes bytes as Python 2's str, and numpy's functions under their old module."""

    def save_bytes(self, data):
        self.write(pickle.BINSTRING + struct.pack("<i", len(data)) + data)

    def save_str(self, text):
        self.save_bytes(text.encode())

    dispatch = pickle._Pickler.dispatch | {bytes: save_bytes, str: save_str}


def python2_pickle(value):
    file = io.BytesIO()
    Python2Pickler(file, 2).dump(value)
    return file.getvalue().replace(b"numpy._core.", b"numpy.core.")


def detectron2_pickle(state):
    model = {}
    for key, tensor in state.items():
        parts = key.split(".")
        parts[:1] = (
            [f"res{int(parts[0][5]) + 1}"] if key.startswith("layer") else ["stem", parts[0]]
        )
        name = ".".join(f"conv{x[2]}.norm" if x.startswith("bn") else x for x in parts)
        model[name.replace("downsample.0", "shortcut").replace("downsample.1", "shortcut.norm")] = (
            tensor.numpy()
        )
    return pickle.dumps({"model": model, "__author__": "torchvision", "matching_heuristics": True})


def old_tar(state, extra=None):
    """Write torch's first format, with Parameters for the weights as torch 0.1 had."""
    state = {name: x for name, x in state.items() if x.is_floating_point()}
    storages, tensors, main = io.BytesIO(), io.BytesIO(), io.BytesIO()
    for file in (storages, tensors):
        pickle.dump(len(state), file, 2)
    for key, x in enumerate(state.values()):
        pickle.dump((1000 + key, "cpu", torch.FloatStorage), storages, 2)
        storages.write(
            struct.pack("<q", x.numel() + 2)
            + np.append(np.ones(2, "<f4"), x.numpy().ravel()).tobytes()
        )
        pickle.dump((key, 1000 + key, torch.FloatTensor), tensors, 2)
        tensors.write(struct.pack(f"<q{2 * x.dim() + 1}q", x.dim(), *x.shape, *x.stride(), 2))
    pickle.dump([], storages, 2)

    class Reference(int):
        pass

    class OldParameter:
        def __init__(self, key):
            self.key = key

        def __reduce__(self):
            return nn.Parameter, (), (Reference(self.key), None, None, True, False)

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            return str(int(value)) if isinstance(value, Reference) else None

    content = OrderedDict(
        (name, Reference(key) if "running" in name else OldParameter(key))
        for key, name in enumerate(state)
    )
    Pickler(main, 2).dump(content | (extra or {}))
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w", format=tarfile.PAX_FORMAT) as tar:
        for name, file in {"pickle": main, "tensors": tensors, "storages": storages}.items():
            info = tarfile.TarInfo(name)
            info.size = file.tell()
            tar.addfile(info, io.BytesIO(file.getvalue()))
    return archive.getvalue()
