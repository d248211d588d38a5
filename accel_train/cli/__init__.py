"""Implements the `accel-train` command."""
