"""What a run keeps on disk, and how it is found again. No torch."""
