"""Run WDL, TES batches and Tibanna jobs on Slurm as job arrays."""

__version__ = "0.1.0"
