"""Numbers and paths, formatted for the screen."""

from pathlib import Path


def count(amount: float) -> str:
    for size, unit in ((1e9, "B"), (1e6, "M")):
        if amount >= size * 0.9995:
            return f"{amount / size:.3g} {unit}"
    return f"{amount:,.0f}"


def file_size(size: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1024
    return f"{size:,.2f} TiB"


def counted(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 'es' if noun.endswith('s') else 's'}"


def listed(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def short_path(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
