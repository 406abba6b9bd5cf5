"""Other frameworks' spellings. Each translates its keys into a native recipe's data."""
