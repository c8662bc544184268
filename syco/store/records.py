"""Reading the JSON file in which an experiment's folder describes itself."""

from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from syco.errors import SycoError

Record = TypeVar("Record", bound=BaseModel)


def read_record(record: type[Record], path: Path, command: str) -> Record:
    if not path.is_file():
        raise SycoError(
            f"{path.parent} is not a folder that {command} wrote: it has no {path.name}."
        )
    try:
        return record.model_validate_json(path.read_bytes())
    except ValidationError as error:
        raise SycoError(
            f"{path} is damaged, or from another version of syco: {error.errors()[0]['msg']}."
        ) from error
