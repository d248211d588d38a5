"""Tensor operations that beat the stock ones and give the same gradients."""
