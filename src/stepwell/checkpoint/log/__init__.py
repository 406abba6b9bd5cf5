"""A run's log: handing it to the loggers as it grows, and reading it back."""
