"""Slurm and the local executor, behind one protocol."""
