"""Metrics of generated text and of labels, as `evaluate` modules that work offline."""
