"""Synthetic data for the demos. Every company, number and link in it is made up."""
