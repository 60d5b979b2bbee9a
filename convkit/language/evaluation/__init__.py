"""Parses and evaluates the expressions and bodies of rules."""
