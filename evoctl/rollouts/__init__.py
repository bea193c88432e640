"""Closed-loop episodes of a controller on a task, behind one interface."""
