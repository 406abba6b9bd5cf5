"""How a number is kept. Like a rule, each format is written once and runs on every backend."""
