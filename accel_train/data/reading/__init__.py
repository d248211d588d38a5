"""This package finds the files of an entry of `data.train`, and reads their records."""
