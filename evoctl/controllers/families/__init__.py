"""The controller families. `registry` lists them."""
