"""Carries trained weights over to a model whose norms are of another kind.

1. `sites.py` lists the layers that can have a norm.
2. `plan.py` compares them with the file, and finds the swaps.
3. `convert.py` computes each swapped layer's tensors, from statistics if there are any.
4. `measure.py` measures those statistics on training batches, and converts again.
"""
