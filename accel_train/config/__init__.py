"""This package defines the settings, and makes them from recipes and overrides."""
