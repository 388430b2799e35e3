"""Scores, spectra, series and the report."""
