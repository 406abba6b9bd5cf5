"""What is in a checkpoint's files: tensors, other values, shards, and other tools' pickles."""
