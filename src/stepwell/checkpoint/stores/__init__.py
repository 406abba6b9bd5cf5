"""Where a checkpoint's bytes go, and how a commit happens there."""
