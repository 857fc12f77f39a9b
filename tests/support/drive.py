"""Runs several exported scripts in one set of processes, since starting a rank costs more than a tiny job."""

import gc
import os
import runpy
import sys
import traceback
from pathlib import Path

sys.modules["workbench"] = None  # Any import of it now fails, as where it is not installed.

environment = dict(os.environ)
for script in sys.argv[1:]:
    os.environ.update(environment)  # ZeRO changes LOCAL_RANK.
    sys.argv = [script, "--out", str(Path(script).parent)]
    try:
        runpy.run_path(script, run_name="__main__")
    except Exception:
        traceback.print_exc()
        # Every rank meets a non-finite loss together. After any other error the ranks may be out of step.
        if not isinstance(sys.exception(), FloatingPointError):
            os._exit(1)
    gc.collect()
