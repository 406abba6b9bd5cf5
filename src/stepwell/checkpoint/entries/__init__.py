"""One handler for each kind of entry in a run's state: the entry as files, and back."""
