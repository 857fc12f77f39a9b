"""Reading the data. Every choice arrives as a plain value in a dialect; nothing is guessed here.

These functions, and a task's `encode`, must name no library's module: they import its names with `from`. datasets keys
its cache by pickling them, and would pickle a whole module that lies outside site-packages, which fails.
"""
