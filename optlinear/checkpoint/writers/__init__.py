"""What optlinear writes: one file for each kind of folder."""
