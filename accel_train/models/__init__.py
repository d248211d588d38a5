"""Loading Transformers models and tokenizers, and running them on flat batches."""
