"""The ways of running a Transformers model on a `Batch`."""
