"""Runs a grid of configs, and writes its tables and plots."""
