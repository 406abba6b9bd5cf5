"""verl's optimizer blocks, a file for each back end."""
