"""An output gets its name only when it is whole."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from data.cache import flush_files
from errors import UserError


@contextmanager
def drafted(dest: Path) -> Iterator[Path]:
    """Where to write the file, or make the folder, that becomes `dest` if all goes well."""
    try:
        dest.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=f".{dest.name}.draft-", dir=dest.parent) as scratch:
            draft = Path(scratch, dest.name)
            yield draft
            flush_files(draft if draft.is_dir() else draft.parent)
            draft.replace(dest)
    except OSError as error:
        raise UserError(f"cannot write {dest}: {error.strerror or error}") from None
