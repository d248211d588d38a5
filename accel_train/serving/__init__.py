"""A trained model behind OpenAI's HTTP API."""
