"""This package turns records into token ids on disk."""
