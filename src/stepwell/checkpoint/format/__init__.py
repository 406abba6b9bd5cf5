"""What is in a checkpoint's files: the manifest, tensors, other values, and shards."""
