"""An `Entry` for each kind of object in a run's state: the object as files, and back."""
