"""Using a trained model: on files, over HTTP, and exported."""
