"""From an entry of `data.train` to its records."""
