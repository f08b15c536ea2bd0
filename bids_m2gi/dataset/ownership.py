"""Which files in an output folder are m2gi's to replace."""

import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from bids_m2gi.dataset.records import Record, Records
from bids_m2gi.errors import WriteError
from bids_m2gi.messages import log

RECORDED_SINCE = Path("logs/jobs/.since")
"""As old as the records. A file from before them, as when they were deleted, is taken for m2gi's."""
EDITED = Path("logs/edited")


@dataclass(frozen=True)
class Owner:
    """Looks at each file that a job is about to write, and has it noted in the job's journal."""

    records: Records
    record: Record

    def announce(self, path: Path) -> None:
        file = path.relative_to(self.records.root).as_posix()
        if file not in self.record.files and path.exists():
            self._make_way(path, file)
        self.records.announce(self.record, path)

    def _make_way(self, path: Path, file: str) -> None:
        """Refuse a file that m2gi did not write, and keep a copy of one that has been changed since it did."""
        sizes, status = self._own if file in self._own else self._others, path.stat()
        if file not in sizes and not self._predates_records(path):
            raise WriteError(
                f"{path} is in the way: m2gi has no record of writing it, and will not replace it. Move it away. "
                "If it is m2gi's, and some records were lost, delete all of logs/jobs."
            )
        if sizes.get(file) not in (None, status.st_size):
            copy = EDITED / str(int(status.st_mtime)) / file
            (self.records.root / copy).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, self.records.root / copy)
            log.warning("%s was changed after m2gi wrote it, and is written anew. A copy is kept as %s.", path, copy)

    def _predates_records(self, path: Path) -> bool:
        since = self.records.root / RECORDED_SINCE
        return not since.exists() or path.stat().st_ctime_ns < since.stat().st_mtime_ns

    def _written_by(self, name: str) -> dict[str, int | None]:
        """Files with their sizes, which are not known where the job was cut off."""
        return {**(self.records.get(name) or Record(name)).files, **dict.fromkeys(self.records.begun(name))}

    @cached_property
    def _own(self) -> dict[str, int | None]:
        return self._written_by(self.record.name)

    @cached_property
    def _others(self) -> dict[str, int | None]:
        """A file can pass to another job of its subject or of the group level."""
        names = [name for folder in {self.record.name.split("/")[0], "group"} for name in self.records.names(folder)]
        return {file: size for name in names for file, size in self._written_by(name).items()}
