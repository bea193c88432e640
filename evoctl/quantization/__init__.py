"""Conversion of a float Program to an integer one that cannot overflow."""
