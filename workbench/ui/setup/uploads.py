"""A file that the browser sends in pieces, and that becomes a file in the working folder."""

import filecmp
import tempfile
from pathlib import Path

from ...errors import UserError
from ..files import free_path


class Upload:
    """Nothing appears under the file's name until all of it has come, and an abandoned upload leaves nothing."""

    def __init__(self, name: str, size: int) -> None:
        self._wanted, self._size, self._received = Path(Path(name).name or "data").absolute(), size, 0
        try:
            self._scratch = tempfile.TemporaryDirectory(dir=self._wanted.parent, prefix=".workbench-")
        except OSError as error:
            raise self._failure(error) from None

    def add(self, offset: int, content: bytes | memoryview) -> Path | None:
        """The file, once it is whole. One of the same name is kept, and is reused if it has the same content."""
        if offset != self._received:
            raise UserError(f"A piece of {self._wanted.name} was lost on its way. Drop the file again.")
        draft = Path(self._scratch.name, "upload")
        try:
            with draft.open("ab") as file:
                self._received += file.write(content)
            if self._received < self._size:
                return None
            is_there = self._wanted.is_file() and filecmp.cmp(draft, self._wanted, shallow=False)
            whole = self._wanted if is_there else draft.rename(free_path(self._wanted))
        except OSError as error:
            self._scratch.cleanup()
            raise self._failure(error) from None
        self._scratch.cleanup()
        return whole

    def _failure(self, error: OSError) -> UserError:
        return UserError(f"Cannot write {self._wanted}: {error.strerror}. Copy the file yourself, and give its path.")
