"""The sizes above which data is rejected, streamed or only sampled."""

from ..errors import UserError

SAMPLE_ROWS = 1000  # Columns are proposed from at most this many rows, and from those that first show a column.
ROW_CHARACTERS = 10_000_000  # The script's CSV and JSON readers have the same limit.
COLUMN_DEPTH = 8
NESTED_COLUMNS = 1000  # Beyond this many columns, those inside an object are no longer listed one by one.
COLUMNS = 20_000
CLASSES = 10_000
LABEL_CHARACTERS = 200
DOCUMENT_BYTES = 200 * 10**6  # A JSON object that wraps its rows is read into memory at once.
STREAM_BYTES = 2 * 10**9  # A larger Hub dataset is streamed.
STREAMED_EVALUATION_ROWS = 2000


def row_too_long(place: str) -> UserError:
    return UserError(
        f"{place}: the row is longer than the limit of {ROW_CHARACTERS:,} characters. Split it into shorter rows."
    )
