"""Serves a trained model over OpenAI's HTTP API."""
