"""The one loop, and what hangs off it."""
