"""The built-in callbacks, which send a run's metrics to other programs."""
