"""Runs things: training, testing and benchmarks."""
