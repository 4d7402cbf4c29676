"""Finds, opens and loads pretrained weights.

`read.read_weights` turns `MODEL.WEIGHT` into a `record.Weights`: `sources` fetches the file,
`containers` opens it, and one of the `formats` renames its tensors by an explicit key map.

`load.load_into` copies those weights into a model: `placement`, `norm_state` and `class_rows`
adapt the tensors to it, and `fit` refuses them if they still do not match.
"""
