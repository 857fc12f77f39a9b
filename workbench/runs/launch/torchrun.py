"""torchrun for one machine, on a free port and on loopback only. Run as a file, with torchrun's own arguments.

Whatever address it is given, torchrun's store listens on every interface. So the store is opened here first, on a
socket that is already bound; torchrun's static rendezvous then shares it.
"""

import os
import signal
import socket
import sys

from torch.distributed import TCPStore, run
from torch.distributed.elastic.multiprocessing.api import PContext, SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

LOOPBACK = "127.0.0.1"
# torchrun gives ranks 30 s to exit, whatever the reason. That is too long for ranks that are waiting for a dead one,
# and too short for ranks that were asked to stop and are writing a checkpoint.
SECONDS_AFTER_A_FAILURE = 5
SECONDS_AFTER_A_SIGNAL = 3600


def set_grace_periods(survivors: set[int]) -> None:
    """This also adds to `survivors` the PIDs of the ranks that were still alive when torchrun began to end them."""
    close = PContext.close

    def close_in_time(self: PContext, death_sig: signal.Signals | None = None, timeout: int = 0) -> None:
        survivors.update(filter(is_alive, self.pids().values()))
        close(self, death_sig, SECONDS_AFTER_A_SIGNAL if death_sig else SECONDS_AFTER_A_FAILURE)

    PContext.close = close_in_time  # type: ignore[method-assign]


def is_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True


def main(arguments: list[str]) -> int:
    survivors: set[int] = set()
    set_grace_periods(survivors)
    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    store = TCPStore(
        LOOPBACK, port, is_master=True, wait_for_workers=False, multi_tenant=True, master_listen_fd=listener.detach()
    )
    rendezvous = ["--nnodes=1", "--rdzv-backend=static", f"--master-addr={LOOPBACK}", f"--master-port={store.port}"]
    try:
        run.run(run.parse_args([*rendezvous, *arguments]))
    except ChildFailedError as error:
        # Print one line per rank, starting with the first to die, instead of a traceback that would bury the ranks'
        # own.
        for rank, failure in sorted(
            error.failures.items(), key=lambda item: (item[1].pid in survivors, item[1].exitcode > 0)
        ):
            code = failure.exitcode
            fate = f"was killed by {failure.signal_name()}" if code < 0 else f"exited with code {code}"
            print(f"Rank {rank} {fate}.", file=sys.stderr)
        return 1
    except SignalException as error:
        return 128 + error.sigval
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
