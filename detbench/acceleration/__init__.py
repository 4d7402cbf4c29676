"""Compiles and captures a function of fixed shapes, and checks the result."""
