"""Keeps a run on disk, and finds it again. Nothing here imports torch."""
