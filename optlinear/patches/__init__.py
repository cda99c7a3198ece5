"""Every change that optlinear makes to another library. `table.py` lists them all."""
