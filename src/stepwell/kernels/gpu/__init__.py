"""The Triton backend: one launch for any number of tensors, through a table of pointers."""
