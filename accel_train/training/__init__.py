"""Trains a model: the step, the loop, what happens between steps, and a run from start to end."""
