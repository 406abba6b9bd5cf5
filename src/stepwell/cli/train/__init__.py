"""`stepwell train`: a causal language model, from data to checkpoints."""
