"""What all optimizers share: the base class, state, gradient statistics, launches and release."""
