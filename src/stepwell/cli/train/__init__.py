"""`stepwell train`: a causal language model, from text to checkpoints."""
