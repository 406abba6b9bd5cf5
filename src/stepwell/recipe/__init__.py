"""Recipes: their schema, reading them, and building an optimizer from one."""
