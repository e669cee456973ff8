"""Tasks in the agent's state file: the default task store."""

import builtins
import sqlite3
import time

from a2a.server.cluster import ConcurrentTaskModificationError, StoredTask, TaskVersion, VersionedTaskStore
from a2a.server.context import ServerCallContext
from a2a.server.events import Event
from a2a.types import ListTasksRequest, ListTasksResponse, Task, TaskState
from a2a.utils.constants import DEFAULT_LIST_TASKS_PAGE_SIZE, TERMINAL_TASK_STATES
from a2a.utils.errors import InvalidParamsError
from a2a.utils.task import ListTasksCursor, decode_list_tasks_cursor, encode_list_tasks_cursor

from hopseal.a2a.server.call_context import get_owner, get_token_source
from hopseal.server.state_file import ROW_OVERHEAD_BYTES, StateFile

RETENTION_SECONDS = 24 * 3600
MAX_PAGE_BYTES = 16 * 1024 * 1024
_MAX_TIME = 2**63 - 1
_NO_TIME = -_MAX_TIME  # A task without a status timestamp is listed last.

_INSERT = """
    INSERT INTO tasks (context_id, state, status_time, expires_at, size, body, id, owner,
        calling_agent, chain_expires_at, version)
    VALUES (?1, ?2, ?3, max(?4, ?10), ?5, ?6, ?7, ?8, ?9, ?10, 1) ON CONFLICT DO NOTHING RETURNING version"""
# The scalar max() is NULL for an open task, which has no expiry. ?9 is NULL for a cancel, which takes any version.
_UPDATE = """
    UPDATE tasks SET context_id = ?1, state = ?2, status_time = ?3, expires_at = max(?4, chain_expires_at),
        size = ?5, body = ?6, version = version + 1
    WHERE id = ?7 AND owner = ?8 AND expires_at IS NULL AND version = coalesce(?9, version) RETURNING version"""


class _RowVersion(TaskVersion):
    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number


class FileTaskStore(VersionedTaskStore):
    """A finished task never changes. It is deleted after `retention_seconds`, but not before its chain has expired."""

    def __init__(self, file: StateFile, retention_seconds: float = RETENTION_SECONDS) -> None:
        self._file = file
        self._retention_seconds = retention_seconds

    async def save(
        self,
        task: Task,
        *,
        event: Event | None,
        prev: Task | None,
        prev_version: TaskVersion,
        context: ServerCallContext,
    ) -> TaskVersion:
        body, status = task.SerializeToString(), task.status
        status_time = _clamp_time(status.timestamp.ToNanoseconds()) if status.HasField("timestamp") else _NO_TIME
        expires_at = time.time() + self._retention_seconds if status.state in TERMINAL_TASK_STATES else None
        size = len(body) + ROW_OVERHEAD_BYTES
        values = (task.context_id, status.state, status_time, expires_at, size, body, task.id, context.user.user_name)
        if isinstance(prev_version, _RowVersion):
            expected_version = None if status.state == TaskState.TASK_STATE_CANCELED else prev_version.number
            rows = await self._file.write(_UPDATE, (*values, expected_version), size=size)
        else:
            origin = (get_owner(context).calling_agent, get_token_source(context).hop.chain_expires_at)
            rows = await self._file.write(_INSERT, (*values, *origin), size=size)
        if not rows:
            raise ConcurrentTaskModificationError(task.id)
        return _RowVersion(rows[0][0])

    async def get(self, task_id: str, context: ServerCallContext) -> StoredTask | None:
        statement = "SELECT version, body FROM tasks WHERE id = ? AND owner = ?"
        for version, body in await self._file.read(statement, (task_id, context.user.user_name)):
            return StoredTask(Task.FromString(body), _RowVersion(version))
        return None

    async def list(self, params: ListTasksRequest, context: ServerCallContext) -> ListTasksResponse:
        """Return a page, newest first. It ends early at MAX_PAGE_BYTES, and then has a `next_page_token`."""
        condition, values = _build_filter(params, context.user.user_name)
        start = _parse_page_token(params.page_token)
        page = ListTasksResponse(page_size=params.page_size or DEFAULT_LIST_TASKS_PAGE_SIZE)

        def read_page(connection: sqlite3.Connection) -> ListTasksResponse:
            (page.total_size,) = connection.execute(f"SELECT count(*) FROM tasks WHERE {condition}", values).fetchone()  # noqa: S608
            rows = connection.execute(
                f"""SELECT status_time, id, size, body FROM tasks WHERE {condition} AND (status_time, id) < (?, ?)
                ORDER BY status_time DESC, id DESC""",  # noqa: S608
                (*values, *start),
            )
            page_bytes, last_position = 0, ListTasksCursor(None, "")
            for status_time, task_id, size, body in rows:
                page_bytes += size
                if len(page.tasks) == page.page_size or (page.tasks and page_bytes > MAX_PAGE_BYTES):
                    page.next_page_token = encode_list_tasks_cursor(last_position)
                    break
                page.tasks.add().ParseFromString(body)
                last_position = ListTasksCursor(status_time, task_id)
            rows.close()
            return page

        return await self._file.run(read_page, is_slow=True)

    async def delete(self, task_id: str, context: ServerCallContext) -> None:
        await self._file.write("DELETE FROM tasks WHERE id = ? AND owner = ?", (task_id, context.user.user_name))


def _build_filter(params: ListTasksRequest, owner: str) -> tuple[str, builtins.list[object]]:
    filters: dict[str, object] = {"owner = ?": owner}
    if params.context_id:
        filters["context_id = ?"] = params.context_id
    if params.status:
        filters["state = ?"] = params.status
    if params.HasField("status_timestamp_after"):
        filters["status_time >= ?"] = _clamp_time(params.status_timestamp_after.ToNanoseconds())
    return " AND ".join(filters), [*filters.values()]


def _parse_page_token(page_token: str) -> tuple[int, str]:
    if not page_token:
        return _MAX_TIME, ""
    cursor = decode_list_tasks_cursor(page_token)
    if (
        cursor
        and cursor.timestamp_ns is not None
        and abs(cursor.timestamp_ns) <= _MAX_TIME
        and cursor.task_id.isprintable()
    ):
        return cursor.timestamp_ns, cursor.task_id
    raise InvalidParamsError("pageToken is not the nextPageToken of an earlier page.")


def _clamp_time(nanoseconds: int) -> int:
    """A protobuf Timestamp reaches the year 9999, which is beyond SQLite's 64-bit integers."""
    return max(_NO_TIME + 1, min(nanoseconds, _MAX_TIME - 1))
