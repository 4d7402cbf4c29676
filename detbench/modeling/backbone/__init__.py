"""Backbones: a body, and the neck that turns its stages into feature maps.

The body is a ResNet, or a model from `timm/` with one of the `adapters`.

To add a built-in body:

1. Write its module in this package. It takes normalised [B, 3, H, W] images, and returns a list of
   feature maps from fine to coarse.
2. Write a `BodyBuilder` in `build.py`. It returns the module and its `BodySpec` (see `base.py`).
3. List that builder in `BUILT_IN_BODIES` in `build.py`. Under the name `Mine`, a config selects it
   with `MODEL.BACKBONE.CONV_BODY Mine-FPN`.

A built-in body is trusted to keep its shapes fixed, which the fast mode needs.
"""
