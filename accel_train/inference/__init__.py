"""Getting outputs from a model."""
