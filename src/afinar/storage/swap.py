"""Putting a new output in the place of an old one, in a way that can be undone after a kill.

One rename replaces a file. A folder, or a file with others beside it, takes several: the old output
steps aside first and the new one arrives last, so the name never leads to a mixture. All that
undoing needs is in the swap's own folder:

    new, old                    the output
    beside/NAME/new, old        each file that goes with it
    begun                       there once all are written, and until the swap is undone
"""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Swap:
    folder: Path
    target: Path
    neighbourhood: Path
    """The folder of the files that go with the target."""

    def stage(self, sidecar: str | None = None) -> Path:
        """Where to write the new output, or its sidecar of this name."""
        slot = self.folder if sidecar is None else self.folder / "beside" / sidecar
        slot.mkdir(parents=True, exist_ok=True)
        return slot / "new"

    def commit(self) -> None:
        others = self.others()
        if others or self.target.is_dir():
            (self.folder / "begun").touch()
            for slot, home in [(self.folder, self.target), *others]:
                if os.path.lexists(home):
                    home.rename(slot / "old")
            for slot, home in others:
                (slot / "new").rename(home)
        (self.folder / "new").replace(self.target)

    def clear(self) -> None:
        """Undo the swap if it is half done, and remove its folder. A kill may come here too."""
        if (self.folder / "begun").exists() and (self.folder / "new").exists():
            for slot, home in [*self.others(), (self.folder, self.target)]:
                if not (slot / "new").exists() and home.is_file():
                    home.rename(slot / "new")
                if os.path.lexists(slot / "old") and not os.path.lexists(home):
                    (slot / "old").rename(home)
            (self.folder / "begun").unlink()
        shutil.rmtree(self.folder, ignore_errors=True)

    def others(self) -> list[tuple[Path, Path]]:
        """For each file beside the output, its folder here and its place."""
        slots = sorted(self.folder.glob("beside/*"))
        return [(slot, self.neighbourhood / slot.name) for slot in slots]
