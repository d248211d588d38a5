"""Throughput beside the Transformers `Trainer`."""
