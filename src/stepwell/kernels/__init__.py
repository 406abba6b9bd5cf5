"""Load, apply the rule, store: one program, and the backends that run it."""
