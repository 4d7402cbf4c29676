"""Compiles and captures a function of fixed shapes, and proves the result."""
