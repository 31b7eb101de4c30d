"""A scripted model, and the suites that a `Checkpointer` or a `ModelProvider` must pass."""
