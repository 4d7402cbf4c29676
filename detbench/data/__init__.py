"""From annotation files and images to padded batches.

`sources` locates a data set and its splits, `readers` parse its labels, and `annotations` checks
and repairs them. `dataset` joins them with the image files, and `training_set` keeps what can be
trained on.
`sampler` plans each batch, `augmentation` renders its samples, and `loader` runs that in workers.
`tiles` cuts images that are too large to be resized whole.
"""
