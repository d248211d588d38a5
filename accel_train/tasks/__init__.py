"""A task says what a recipe trains for. Each has one file."""
