"""Lists runs side by side, and searches for the best settings."""
