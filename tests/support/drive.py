"""Runs several exported scripts in one set of processes, since starting a rank costs more than a tiny job."""

import gc
import runpy
import sys
import traceback
from pathlib import Path

sys.modules["workbench"] = None  # Any import of it now fails, as where it is not installed.

for script in sys.argv[1:]:
    sys.argv = [script, "--out", str(Path(script).parent)]
    try:
        runpy.run_path(script, run_name="__main__")
    except Exception:
        traceback.print_exc()
    gc.collect()
