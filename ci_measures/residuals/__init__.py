"""From columns to whitened residuals: features of a variable, less their mean given Y."""
