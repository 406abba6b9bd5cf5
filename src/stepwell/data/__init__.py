"""`DataLoader`, whose position fits any number of ranks."""
