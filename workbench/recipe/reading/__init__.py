"""Reading the data. Every choice arrives as a plain value in a dialect; nothing is guessed here.

Libraries are imported by `from`, here and in `encoding`. datasets keys its cache by pickling these functions, and would
pickle a whole module that they name if it lies outside site-packages, which fails.
"""
