"""Other tools' checkpoints, each as a `SavedRun`. A reader needs no tool and runs no code."""
