"""Which ranks make up a run, what each holds, and the collectives between them."""
