"""Slurm and the local stand-in, behind one protocol."""
