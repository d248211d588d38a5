"""Loads Transformers models and tokenizers, and runs them on flat batches."""
