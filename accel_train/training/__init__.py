"""The loop, what happens between its steps, and a run from start to end."""
