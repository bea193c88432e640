"""Software-in-the-loop tests: an export on disk must behave exactly as the trained controller."""
