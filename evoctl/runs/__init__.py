"""Run directories, and the settings that a run is made with."""
