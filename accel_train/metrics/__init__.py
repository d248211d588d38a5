"""Scores generated text and labels against their references."""
