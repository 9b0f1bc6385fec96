"""Remembers the items of recent responses, in memory only, for clients that send back just their ids."""

import json
import threading
from collections import OrderedDict
from typing import Any

_MOST_CHARACTERS = 2**25


class RecentItems:
    """An item is found only by its own owner. Any thread may use it."""

    def __init__(self) -> None:
        self._texts: OrderedDict[tuple[str, str], str] = OrderedDict()
        self._size, self._lock = 0, threading.Lock()

    def keep(self, owner: str, item: dict[str, Any]) -> None:
        text = json.dumps(item)
        with self._lock:
            self._size += len(text) - len(self._texts.get((owner, item["id"]), ""))
            self._texts[owner, item["id"]] = text
            while self._size > _MOST_CHARACTERS:
                self._size -= len(self._texts.popitem(last=False)[1])

    def find(self, owner: str, item_id: str) -> str | None:
        """Returns the item as JSON."""
        with self._lock:
            if text := self._texts.get((owner, item_id)):
                self._texts.move_to_end((owner, item_id))
            return text
