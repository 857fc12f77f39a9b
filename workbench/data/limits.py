"""The sizes past which data is refused, streamed or judged by a sample."""

from ..errors import UserError

SAMPLE_ROWS = 1000  # Columns are listed and proposed from these.
ROW_CHARACTERS = 10_000_000  # The script's CSV and JSON readers hold the same figure.
COLUMN_DEPTH = 8
CLASSES = 10_000
LABEL_CHARACTERS = 200
DOCUMENT_BYTES = 200 * 10**6  # A JSON object that wraps its rows is read whole.
STREAM_BYTES = 2 * 10**9  # A larger hub data set is streamed.
STREAMED_EVALUATION_ROWS = 2000


def row_too_long(place: str) -> UserError:
    return UserError(f"{place}: the row is longer than the limit of {ROW_CHARACTERS:,} characters. Split it up.")
