"""Maths and options that several optimizers share."""
