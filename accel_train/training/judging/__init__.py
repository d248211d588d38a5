"""Says whether a model is any good: its baselines, its intervals and its worst records."""
