"""The `accel-train` command."""
