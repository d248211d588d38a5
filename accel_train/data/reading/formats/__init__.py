"""Each format turns a file into numbered rows."""
