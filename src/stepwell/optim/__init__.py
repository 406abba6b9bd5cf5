"""One file for each optimizer: its options, its maths and its name in recipes."""
