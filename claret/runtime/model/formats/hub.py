"""Downloads files from the Hugging Face hub into its cache."""

import contextlib
import glob
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from claret.errors import ModelError
from claret.runtime.model.files import FilePath


def uri_of(source: FilePath) -> str | None:
    """The hub's name that `source` is, if any. A Path has made its `//` one slash, and on Windows a backslash."""
    name = os.fspath(source)
    if not name.startswith(("hf:/", "hf:\\")):
        return None
    return "hf://" + PureWindowsPath(name.removeprefix("hf:").lstrip("/\\")).as_posix()


class Snapshot:
    """One commit of a repository. It starts with the files that match `patterns` at or above the named path.

    Attributes:
        root: Its folder in the cache.
        path: The place there that the name points to.
        files: Every file of the commit, downloaded or not, at its place in the cache.
    """

    def __init__(self, uri: str, patterns: Sequence[str]) -> None:
        import huggingface_hub

        try:
            self._uri = huggingface_hub.parse_hf_uri(uri)
        except ValueError as error:
            raise ModelError(f"{uri} is not a name like hf://OWNER/REPO/PATH: {error}") from error
        inside = PurePosixPath(self._uri.path_in_repo)
        if os.pardir in inside.parts:
            raise ModelError(f"{uri} points outside its repository")
        places = (PurePosixPath(glob.escape(str(place))) for place in (inside, *inside.parents))
        self.root = self._download([str(place / x) for place in places for x in patterns], self._uri.revision)
        self.path = self.root / inside
        try:
            tree = huggingface_hub.get_cached_repo_tree(self._uri.id, repo_type=self._uri.type, revision=self.root.name)
            self.files = [self.root / entry.path for entry in tree]
        except huggingface_hub.errors.CachedRepoTreeNotFoundError:  # offline, with an older client's cache
            self.files = [path for path in self.root.rglob("*") if path.is_file()]

    def fetch(self, paths: Iterable[Path]) -> None:
        """Download those that the commit has and the cache lacks."""
        wanted = {Path(os.path.normpath(path)) for path in paths}
        if missing := [path for path in self.files if path in wanted and not path.exists()]:
            self._download([glob.escape(path.relative_to(self.root).as_posix()) for path in missing], self.root.name)

    def _download(self, patterns: list[str], revision: str | None) -> Path:
        import huggingface_hub

        name = self._uri.id
        try:
            with _byte_bars() as bar:
                folder = huggingface_hub.snapshot_download(
                    name, repo_type=self._uri.type, revision=revision, allow_patterns=patterns, tqdm_class=bar
                )
        except Exception as error:  # its HTTP library's own are among them
            raise ModelError(f"cannot download {name} from the Hugging Face hub: {str(error).strip()}") from error
        return Path(folder)


@contextlib.contextmanager
def _byte_bars() -> Iterator[Any]:
    """A class of bars that show only on a terminal, and once there are bytes to fetch. The hub's own always show."""
    from huggingface_hub.utils.tqdm import tqdm

    with contextlib.ExitStack() as bars:

        class Bar(tqdm):
            def __init__(self, *arguments: Any, **options: Any) -> None:
                is_shown = options.get("unit") == "B" and sys.stderr and sys.stderr.isatty()
                options |= {"disable": not is_shown, "leave": False}
                super().__init__(*arguments, **options)  # type: ignore[no-untyped-call]
                bars.callback(self.close)  # the hub leaves that to the garbage collector

            def display(self, msg: str | None = None, pos: int | None = None) -> bool:
                return bool(self.total and super().display(msg, pos))

        yield Bar
