"""Push notification configs in the agent's state file: the default store for them."""

from a2a.server.context import ServerCallContext
from a2a.server.tasks import PushNotificationConfigStore
from a2a.types import TaskPushNotificationConfig

from hopseal.a2a.server.call_context import get_owner, get_token_source
from hopseal.server.state_file import ROW_OVERHEAD_BYTES, StateFile

_UPSERT = """
    INSERT INTO push_configs (task_id, id, expires_at, owner, calling_agent, size, body) VALUES (?, ?, ?, ?, ?, ?, ?)
    ON CONFLICT (task_id, owner, id)
    DO UPDATE SET expires_at = excluded.expires_at, size = excluded.size, body = excluded.body"""


class FilePushConfigStore(PushNotificationConfigStore):
    """A config is deleted when the chain that set it expires, because no webhook is sent after that."""

    def __init__(self, file: StateFile) -> None:
        self._file = file

    async def set_info(
        self, task_id: str, notification_config: TaskPushNotificationConfig, context: ServerCallContext
    ) -> TaskPushNotificationConfig:
        config = TaskPushNotificationConfig()
        config.CopyFrom(notification_config)
        config.task_id, config.id = task_id, config.id or task_id
        owner, body = get_owner(context), config.SerializeToString()
        expires_at, size = get_token_source(context).hop.chain_expires_at, len(body) + ROW_OVERHEAD_BYTES
        values = (task_id, config.id, expires_at, owner.display_name, owner.calling_agent, size, body)
        await self._file.write(_UPSERT, values, size=size)
        return config

    async def get_info(self, task_id: str, context: ServerCallContext) -> list[TaskPushNotificationConfig]:
        return await self._list_configs(task_id, context.user.user_name)

    async def get_info_for_dispatch(self, task_id: str) -> list[TaskPushNotificationConfig]:
        return await self._list_configs(task_id, owner=None)

    async def delete_info(self, task_id: str, context: ServerCallContext, config_id: str | None = None) -> None:
        statement = "DELETE FROM push_configs WHERE task_id = ? AND owner = ? AND id = coalesce(?, id)"
        await self._file.write(statement, (task_id, context.user.user_name, config_id))

    async def _list_configs(self, task_id: str, owner: str | None) -> list[TaskPushNotificationConfig]:
        statement = "SELECT body FROM push_configs WHERE task_id = ? AND owner = coalesce(?, owner) ORDER BY rowid"
        rows = await self._file.read(statement, (task_id, owner))
        return [TaskPushNotificationConfig.FromString(body) for (body,) in rows]
