"""Fast, exact and resumable training of Transformers models, on Hugging Face Accelerate."""

__version__ = "0.1.0"
