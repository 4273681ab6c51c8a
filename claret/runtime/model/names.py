"""Fresh names for tensors, nodes and layers."""

from collections.abc import Iterable


class FreshNames:
    """Numbers a name that is taken. Saved files hold such names, so a caller's style of numbering must stay."""

    def __init__(self, taken: Iterable[str] = (), separator: str = "_", first: int = 2) -> None:
        self.taken = set(taken)
        self._separator = separator
        self._first = first
        self._next: dict[str, int] = {}

    def take(self, wanted: str) -> str:
        name = wanted
        while name in self.taken:
            number = self._next.get(wanted, self._first)
            self._next[wanted] = number + 1
            name = f"{wanted}{self._separator}{number}"
        self.taken.add(name)
        return name
