"""Each network is one way of running a Transformers model on a `Batch`."""
