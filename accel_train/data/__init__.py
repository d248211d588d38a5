"""This package turns the user's files into flat batches. Nothing in it imports torch."""
