"""A model on its devices: the processes, the backends, memory, and scoring."""
