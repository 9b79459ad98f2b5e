"""Turns a config into a training run, a prediction or a sweep."""
