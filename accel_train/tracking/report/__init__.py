"""One HTML page of how runs went."""
