"""The ways of spreading a run over processes. Nothing outside this package knows which is in use."""
