"""Spreads a model over processes and devices. No code outside this package asks which backend is in use."""
