"""Sweeps over settings, what is measured of them, and the reports."""
