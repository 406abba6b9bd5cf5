"""A parameter's state: what it consists of, where it lives, and what can be read from it."""
