"""The ways of spreading a run over processes. No code outside this package asks which is in use."""
