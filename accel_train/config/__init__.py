"""The settings' types, and how recipes and overrides become settings."""
