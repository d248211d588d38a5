"""From the user's files to flat batches. Nothing here imports torch."""
