"""For every process that a test starts. Full collections take a quarter of the time that torch's imports do."""

import atexit
import gc

gc.set_threshold(700, 10, 1000)
atexit.register(gc.freeze)
