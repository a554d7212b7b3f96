"""The files beside an ONNX model that hold its external data."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple


class DataFiles(NamedTuple):
    """A model that was given as a message has no folders."""

    folders: tuple[Path, ...] = ()
    on_find: Callable[[str, Path], object] | None = None  # before anything is read from the file

    @classmethod
    def beside(cls, model: Path) -> "DataFiles":
        """In the folder of its path and, if that is a symbolic link, in that of its target."""
        return cls((model.parent.resolve(), model.resolve().parent))

    def find(self, location: str, where: str) -> Path:
        """Links are followed, as a Hugging Face cache needs, but must end inside the folders."""
        if not self.folders:
            raise ValueError(f"{where}; load the model by its path, so that the file can be found")
        if os.path.isabs(location) or "\0" in location:
            raise ValueError(f"{where}, which is outside the model's folder or an absolute path")
        for folder in self.folders:
            path = Path(os.path.realpath(folder / location))
            if not any(map(path.is_relative_to, self.folders)):
                raise ValueError(
                    f"{where}, which leads outside the model's folder, by '..' or a symbolic link"
                )
            if os.path.isfile(path):
                if self.on_find:
                    self.on_find(location, path)
                return path
        raise ValueError(f"{where}, which is missing or is not a plain file")
