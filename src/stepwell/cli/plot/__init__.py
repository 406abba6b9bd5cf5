"""`stepwell plot`."""
