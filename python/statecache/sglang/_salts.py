"""Which user's cache_salt each page has, since its key hides that.

A write names only keys, so this stands in front of the two calls by which SGLang's tree prepares one.
"""

import collections
from collections.abc import Iterable
from typing import Any

from .._engines import intercept

_MAX_PAGES = 1 << 18  # that wait to be written
_MAX_DERIVED_SALTS = 1 << 16


def _remember(known: collections.OrderedDict[str, str], key: str, salt: str, limit: int) -> None:
    known[key] = salt
    known.move_to_end(key)
    if len(known) > limit:
        known.popitem(last=False)


class Salts:
    """For the scheduler's thread, but any may call `of_pages`."""

    def __init__(self) -> None:
        self._tree: Any = None
        self._by_page: collections.OrderedDict[str, str] = collections.OrderedDict()
        self._by_derived: collections.OrderedDict[str, str] = collections.OrderedDict()

    def note_request(self, request: Any, tree: Any) -> None:
        """The tree doesn't exist yet when the back end is made."""
        if not request.cache_salt:
            return
        if tree is not self._tree:
            self._tree = tree
            intercept(tree, "build_storage_backup_spec", self._around_backup)
            intercept(tree, "snapshot_buffer_backup", self._around_snapshot)
        # SGLang mixes media into the salt.
        if request.cache_salt != request._user_cache_salt:
            _remember(
                self._by_derived, request.cache_salt, request._user_cache_salt or "", _MAX_DERIVED_SALTS
            )

    def of_pages(self, keys: Iterable[str]) -> str:
        """Of pages of one prompt. Empty for none."""
        return next(filter(None, map(self._by_page.get, keys)), "")

    def _around_backup(self, build: Any, node_id: Any, *arguments: Any, **keywords: Any) -> Any:
        if (backup := build(node_id, *arguments, **keywords)) is not None:
            self._note_pages(backup.hash_value, self._tree.prefetch_anchor_info(node_id)[1])
        return backup

    def _around_snapshot(self, take: Any, *arguments: Any, **keywords: Any) -> Any:
        if (snapshot := take(*arguments, **keywords)) is not None:
            self._note_pages(snapshot.hash_values, snapshot.key.cache_salt)
        return snapshot

    def _note_pages(self, keys: Iterable[str] | None, derived: str | None) -> None:
        if derived and (salt := self._by_derived.get(derived, derived)):
            for key in keys or ():
                _remember(self._by_page, key, salt, _MAX_PAGES)
