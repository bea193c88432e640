"""Rendering of the HTML report, and of the plots of `compare` and `identify`."""
