"""Works out a run's model, data, steps and memory, with no weights loaded."""
