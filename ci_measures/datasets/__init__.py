"""The built-in data sets, and the synthetic laws on which tests are measured."""
