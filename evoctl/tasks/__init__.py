"""Tasks: Plants and Gymnasium environments behind one description."""
