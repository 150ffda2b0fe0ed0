"""Tibanna job descriptions, reduced to TES tasks and WDL runs."""
