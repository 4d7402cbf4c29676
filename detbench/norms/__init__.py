"""Normalisation layers, chosen by name.

To add a built-in norm:

1. Write its class in a module of this package. `group.py` is the shortest example. It is built as
   `Norm(channels)` and called as `forward(x, valid=None)`, where `x` is [N, C, ...] and `valid`
   marks the rows that are not padding.
2. Give it a name in `NORM_FUNC`, in `registry.py`.
3. If it has settings, make them keyword arguments with defaults. Declare their keys in
   `detbench.config`, and pass them on in `build.py`.
4. If it communicates between ranks, add it to `is_synchronised`, in `kinds.py`.

A norm with `running_mean` and `running_var` is treated as a batch norm without further code: it
takes pretrained statistics, is recalibrated, and can be the target of `convert_norms`.
"""
