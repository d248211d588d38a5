"""A trained model outside its run: exported, or behind HTTP."""
