"""What a run will train, and on what, before any weights are loaded."""
