"""Uses a trained model, for `generate`, `eval` and `export`."""
