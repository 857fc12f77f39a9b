"""The script as highlighted lines."""

from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer


def highlighted_lines(script: str) -> list[str]:
    """Escaped HTML, one item a line, with Pygments' classes, which script.css maps to Lab's editor colours."""
    formatter = HtmlFormatter(nowrap=True, classprefix="wb-py-")
    return highlight(script, PythonLexer(stripnl=False), formatter).split("\n")
