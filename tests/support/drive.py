"""Runs several commands in one set of ranks, since starting a rank costs more than a tiny job.

The argument is a JSON file of commands, each a script and its flags. Rank 0 writes how each ended beside it.
"""

import atexit
import gc
import json
import os
import runpy
import signal
import sys
import traceback
from pathlib import Path

import dill.detect

sys.modules["workbench"] = None  # Any import of it now fails, as where it is not installed.
for number in (signal.SIGTERM, signal.SIGINT):
    signal.signal(number, signal.SIG_DFL)  # A forked rank has torchrun's handlers.
atexit._clear()  # Those of the process that this was forked from.
gc.freeze()  # Or each collection below would go through all of torch and transformers.

# datasets hashes a job's functions through dill, which disassembles each anew every time: a quarter of a tiny job.
globals_named, find_globals = {}, dill.detect.nestedglobals


def remembered_globals(function, recurse=True):
    if not (code := dill.detect.code(function)):
        return find_globals(function, recurse)
    if (key := (code.co_code, code.co_names, code.co_consts, recurse)) not in globals_named:
        globals_named[key] = find_globals(function, recurse)
    return list(globals_named[key])


dill.detect.nestedglobals = remembered_globals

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
atexit._run_exitfuncs()  # A forked process skips them.
