"""Using a trained model: `generate`, `eval` and `export`."""
