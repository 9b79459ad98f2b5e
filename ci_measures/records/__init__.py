"""Reads and writes a run's folder, and migrates what earlier releases stored."""
