"""Measures throughput beside the Transformers `Trainer`."""
