"""`optlinear run`: a script that knows nothing of optlinear, with its model loaded inside `Init`."""
