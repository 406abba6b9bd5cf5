"""`stepwell plan`: what a recipe will do, before the run."""
