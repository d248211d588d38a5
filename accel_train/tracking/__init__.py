"""Showing and recording a run's progress."""
