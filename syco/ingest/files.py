"""Opening a user's file, or saying why not."""

from pathlib import Path

from syco.errors import SycoError


def require_size(path: Path, limit: int) -> None:
    if not path.is_file():
        raise SycoError(f"There is no file {path}.")
    if path.stat().st_size > limit:
        raise SycoError(f"{path.name} is larger than the limit of {limit // 2**20} MB.")


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
    else:
        # UTF-16 without a byte-order mark decodes, with a NUL beside each letter.
        if "\0" not in text:
            return text
        line = text.count("\n", 0, text.index("\0")) + 1
    raise SycoError(f"{path.name}, line {line}: the text is not UTF-8. Save the file as UTF-8.")
