"""What a recipe trains for: one file a task."""
