"""Keeps pages readable for saves, without ever keeping one from a request. For the scheduler's thread."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from ._messages import Pages


@dataclass(eq=False)
class Hold:
    pages: list[Pages]  # for each group
    on_lost: Callable[[], None] | None = None
    is_lost: bool = False  # vLLM has given one of the pages to someone else

    def page_ids(self) -> Iterable[int]:
        return (page for run in self.pages for page in run.ids)


class Holds:
    """A held page is pinned, with one reference in vLLM's pool, until the engine runs short of pages. From
    then on it counts as free, and stays readable until the engine really takes it."""

    def __init__(self, block_pool: Any) -> None:
        self.null_page: int = block_pool.null_block.block_id  # stands in a table for a page that was freed
        self._pool = block_pool
        self._holders: dict[int, set[Hold]] = {}
        self._pinned: set[int] = set()

    def __len__(self) -> int:
        return len(self._holders)

    def take(self, pages: list[Pages]) -> Hold:
        hold = Hold(pages)
        new = [page for page in hold.page_ids() if page not in self._pinned]
        self._pool.touch([self._pool.blocks[page] for page in new])
        self._pinned.update(new)
        for page in hold.page_ids():
            self._holders.setdefault(page, set()).add(hold)
        return hold

    def release(self, hold: Hold) -> None:
        """Releasing it again does nothing."""
        freed = []
        for page in hold.page_ids():
            holders = self._holders.get(page, set())
            holders.discard(hold)
            if not holders and self._holders.pop(page, None) is not None and page in self._pinned:
                self._pinned.remove(page)
                freed.append(self._pool.blocks[page])
        # vLLM evicts in this order, and a prefix should lose its tail first.
        self._pool.free_blocks(freed[::-1])

    def idle_pages(self, hold: Hold | None = None) -> int:
        """Those that no request uses, of all holds or of one."""
        pages = self._holders if hold is None else hold.page_ids()
        return sum(self._pool.blocks[page].ref_cnt == (page in self._pinned) for page in pages)

    def give_way(self) -> bool:
        """Lets the engine have the pages that no request uses. False if there were none."""
        idle = [self._pool.blocks[page] for page in self._idle_pinned()]
        self._pinned.difference_update(block.block_id for block in idle)
        # The newest go first, so that the saves which are next in turn keep theirs longest.
        self._pool.unpin_blocks(idle[::-1], self._on_reuse)
        return bool(idle)

    def are_all_that_is_used(self) -> bool:
        used = self._pool.num_gpu_blocks - self._pool.get_num_free_blocks()
        return bool(used == len(self._idle_pinned()) + 1)  # and the null page

    def lose_all(self) -> None:
        self._lose({hold for holders in self._holders.values() for hold in holders})

    def _idle_pinned(self) -> list[int]:
        return [
            page for page in self._holders if page in self._pinned and self._pool.blocks[page].ref_cnt == 1
        ]

    def _on_reuse(self, block: Any) -> None:
        self._lose(set(self._holders.get(block.block_id, ())))

    def _lose(self, holds: set[Hold]) -> None:
        for hold in holds:
            hold.is_lost = True
            self.release(hold)
            if hold.on_lost is not None:
                hold.on_lost()
