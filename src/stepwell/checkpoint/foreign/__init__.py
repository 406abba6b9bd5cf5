"""Other tools' checkpoints. Reading one needs none of those tools, and runs no code."""
