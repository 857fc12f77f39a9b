"""Runs several commands in one set of ranks, since starting a rank costs more than a tiny job.

The argument is a JSON file of commands, each a script and its flags. Rank 0 writes how each ended beside it.
"""

import gc
import json
import os
import runpy
import signal
import sys
import traceback
from pathlib import Path

sys.modules["workbench"] = None  # Any import of it now fails, as where it is not installed.
for number in (signal.SIGTERM, signal.SIGINT):
    signal.signal(number, signal.SIG_DFL)  # A forked rank has torchrun's handlers.
gc.freeze()  # Or each collection below would go through all of torch and transformers.

commands, environment, exits = Path(sys.argv[1]), dict(os.environ), []
for command in json.loads(commands.read_text()):
    os.environ.update(environment)  # ZeRO changes LOCAL_RANK.
    sys.argv = command
    try:
        runpy.run_path(command[0], run_name="__main__")
        exits.append(0)
    except SystemExit as refusal:
        exits.append(refusal.code)
    except Exception as error:
        traceback.print_exc()
        exits.append(f"{type(error).__name__}: {error}")
        # Every rank meets these together. After any other error the ranks may be out of step.
        if not isinstance(error, FloatingPointError) and environment["WORLD_SIZE"] != "1":
            os._exit(1)
    gc.collect()
if environment["RANK"] == "0":
    commands.with_suffix(".exits").write_text(json.dumps(exits))
