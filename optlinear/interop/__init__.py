"""Recognising, reading and writing other libraries' objects.

Nothing here patches anything or imports more of optlinear than its errors, so every part may use it. A
library is imported only by a function that needs it.
"""
