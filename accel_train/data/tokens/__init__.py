"""From records to token ids on disk."""
