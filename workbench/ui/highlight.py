"""The script as highlighted lines."""

from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer


def highlighted_lines(script: str) -> list[str]:
    """One item of escaped HTML per line, with Pygments' classes, which script.css maps to JupyterLab's colours."""
    formatter = HtmlFormatter(nowrap=True, classprefix="wb-py-")
    return highlight(script, PythonLexer(stripnl=False), formatter).split("\n")
