"""Gets outputs from a model: decoding, and the `Predictor` that a task is given."""
