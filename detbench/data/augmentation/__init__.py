"""Varies the training samples.

`draws` decides all that changes a sample's shape beforehand, so that every rank knows it. `render`
then makes the pixels and the targets, and depends on nothing but the plan.
"""
