"""Each optimizer's maths, written once, and the state that it declares."""
