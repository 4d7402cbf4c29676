"""Finds, opens and loads pretrained weights. Each foreign format is an explicit key map."""
