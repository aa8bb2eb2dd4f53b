"""Consume an asynchronous iterable from synchronous code, with cancellation."""

import asyncio
from collections.abc import AsyncIterable, Generator
from contextlib import closing, suppress
from queue import Queue
from threading import Thread
from typing import Any

_END_OF_STREAM = object()


def iterate_in_thread[T](iterable: AsyncIterable[T]) -> Generator[T]:
    """Yield the items of `iterable`, which runs on an event loop in another thread.

    An early exit raises CancelledError at the innermost `await` of `iterable`, so nested asynchronous generators unwind
    in order. Closing only the outermost one would leave the others to be finalized concurrently, with tracebacks.
    """
    queue: Queue[Any] = Queue(maxsize=1)

    async def forward_items() -> None:
        async for item in iterable:
            queue.put(item)  # blocks the loop on purpose: the task must only ever be suspended inside `iterable`

    def run_loop() -> None:
        with suppress(BaseException):  # `task.result()` raises it in the consumer's thread
            loop.run_until_complete(task)
        queue.put(_END_OF_STREAM)

    with closing(asyncio.new_event_loop()) as loop:
        task = loop.create_task(forward_items())
        item = None
        Thread(target=run_loop, daemon=True).start()
        try:
            while (item := queue.get()) is not _END_OF_STREAM:
                yield item
        finally:
            loop.call_soon_threadsafe(task.cancel)
            while item is not _END_OF_STREAM:
                item = queue.get()
        task.result()
