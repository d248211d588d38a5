"""Each format turns a file into numbered rows; `detect` chooses among them."""
