"""These tensor operations are faster than the stock ones, and give the same gradients."""
