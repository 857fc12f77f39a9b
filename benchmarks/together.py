"""Several benchmarks at once, so that the small cases of one fill the memory that the large ones of another leave.

    python benchmarks/together.py --data FOLDER [OPTION ...] -- "speed lora nf4 --peers" "memory --measure held-out"

The options before the two dashes go to each benchmark. The first benchmark's cases get the machine first.
"""

import importlib
import shlex
import sys

from harness import new_parser, run_cases


def main() -> None:
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    shared = sys.argv[1:split]
    options, lists = new_parser(__doc__).parse_args(shared), []
    for name, *arguments in map(shlex.split, sys.argv[split + 1 :]):
        lists.append(importlib.import_module(name).parse([*arguments, *shared])[1])
    run_cases(options, *lists)


if __name__ == "__main__":
    main()
