"""Compilation of a Program to machine code for a CPU or an NVIDIA GPU."""
