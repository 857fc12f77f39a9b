"""torchrun for one machine, on a free port and on loopback only. Run as a file, with torchrun's own arguments.

Whatever address it is given, torchrun's store listens on every interface. So the store is opened here first, on a
socket that is already bound; torchrun's static rendezvous then shares it.
"""

import signal
import socket
import sys

from torch.distributed import TCPStore, run
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

LOOPBACK = "127.0.0.1"


def main(arguments: list[str]) -> int:
    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    store = TCPStore(
        LOOPBACK, port, is_master=True, wait_for_workers=False, multi_tenant=True, master_listen_fd=listener.detach()
    )
    rendezvous = ["--nnodes=1", "--rdzv-backend=static", f"--master-addr={LOOPBACK}", f"--master-port={store.port}"]
    try:
        run.run(run.parse_args([*rendezvous, *arguments]))
    except ChildFailedError as error:
        # One line a rank, in place of a traceback that would bury theirs. SIGTERM is how torchrun ends the survivors.
        for rank, failure in sorted(error.failures.items(), key=lambda item: item[1].exitcode == -signal.SIGTERM):
            code = failure.exitcode
            fate = f"was killed by {failure.signal_name()}" if code < 0 else f"exited with code {code}"
            print(f"Rank {rank} {fate}.", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
