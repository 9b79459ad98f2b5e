"""From columns to whitened residuals: features of a variable, less their mean given Y.

The tests and the constraint take the same five steps.

1. Put the columns on one scale, with `core/warp.py`.
2. Regress the variable's numbers on Y, which leaves its noise.
3. Take linear and Gaussian features of that noise and of the classes, with `features.py`.
4. Regress those features on Y.
5. Whiten what is left, with `whitening.py`.

`residualize.py` does so for the rows of a test, and keeps the hat matrix that the null distribution needs.
`fitted.py` keeps the steps as pytrees, which the constraint applies to new batches under `jit`.
"""
