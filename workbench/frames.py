"""A notebook's DataFrame as a file that a script in another process can read."""

import hashlib
from pathlib import Path
from typing import Any


def store_frame(frame: Any) -> str:
    """Write the frame as Parquet, named by its content, in the working folder, where it outlives the kernel."""
    content = frame.rename(columns=str).to_parquet(index=False)
    path = Path("workbench-data", f"{hashlib.sha256(content).hexdigest()[:16]}.parquet").absolute()
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content)
    return str(path)
