"""From a step's tensors to kernel launches: checks, batches and the passes of a rule."""
