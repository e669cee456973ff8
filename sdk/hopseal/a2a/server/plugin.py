"""The a2a-sdk plugin that connects the guards to a request handler."""

import asyncio
import contextvars
import logging
from typing import Any

from a2a.plugins import ExecutionPlugin, PluginManager, ServerPlugin, TaskObserverPlugin, sequential
from a2a.plugins.types import ServerRequest, ServerResponse, TaskEventInfo
from a2a.server.agent_execution import RequestContext, RequestContextBuilder, SimpleRequestContextBuilder
from a2a.server.cluster.task_store import LegacyTaskStoreAdapter, VersionedTaskStore
from a2a.server.context import ServerCallContext
from a2a.server.events import Event
from a2a.server.id_generator import IDGenerator
from a2a.server.tasks import InMemoryTaskStore, PushNotificationConfigStore, TaskStore
from a2a.types import Message, Task
from a2a.utils.constants import TERMINAL_TASK_STATES
from a2a.utils.errors import A2AError, InternalError

from hopseal.a2a.compatibility import STREAM_END, get_task_table
from hopseal.a2a.server import task_polling, terminal_statuses
from hopseal.a2a.server.call_context import Call, get_owner, get_request_state, get_token_source
from hopseal.a2a.server.cluster.task_reaper import TaskReaper
from hopseal.a2a.server.cluster.task_registry import TaskRegistry
from hopseal.a2a.server.cluster.task_resumer import TaskResumer
from hopseal.a2a.server.cluster.task_writer import TaskWriter, build_call_context
from hopseal.a2a.server.executor import Executor
from hopseal.a2a.server.prefer_wait import PreferWaitHandler
from hopseal.a2a.server.push_notifications import WebhookSender
from hopseal.a2a.server.quotas import Quotas
from hopseal.a2a.server.request_validation import RequestValidator, create_stream_call
from hopseal.cancellation import preserve_cancellation
from hopseal.client.agent import Agent
from hopseal.errors import HopsealError
from hopseal.server.database_state_store import DatabaseStateStore
from hopseal.server.file_state_store import FileStateStore
from hopseal.server.middleware import log_rejection
from hopseal.server.state_file import StateFile
from hopseal.server.state_store import StateStore, StateUnavailable

log = logging.getLogger(__name__)

MAX_STREAMS = 100
TICK_SECONDS = 0.5


class Plugin(ServerPlugin, ExecutionPlugin, TaskObserverPlugin):
    """Applies the guards to an existing a2a-sdk request handler. Its hook methods are for a2a-sdk to call.

    Args:
        agent: This agent.
        executor: The `hopseal.a2a.Executor` that the request handler was given.
        task_store: The request handler's task store.
        push_config_store: The request handler's push config store, if it has one.
        max_streams: How many streams one (principal, calling agent) may have open at this worker.
        quotas: Limits on open tasks and stored bytes.
        state_store: Stores the guards' state. The default is a table beside one of a2a-sdk's database task stores,
            and the agent's state file for any other task store.
        context_id_generator: Generates a `contextId` for a message that has none.
        request_context_builder: The request handler's, if it has one. It also builds a resumed execution's context.

    Attributes:
        memory: The state store in use. Pass it to `hopseal.Middleware` as `memory`.
        webhooks: Pass it to the request handler as `push_sender`. None without `push_config_store`.
    """

    name = "hopseal"

    def __init__(
        self,
        agent: Agent,
        executor: Executor,
        task_store: TaskStore | VersionedTaskStore,
        push_config_store: PushNotificationConfigStore | None = None,
        *,
        max_streams: int = MAX_STREAMS,
        quotas: Quotas | None = None,
        state_store: StateStore | None = None,
        context_id_generator: IDGenerator | None = None,
        request_context_builder: RequestContextBuilder | None = None,
    ) -> None:
        if executor.is_resumable and isinstance(task_store, InMemoryTaskStore):
            raise ValueError("resume=True needs a task_store that survives a restart. Drop InMemoryTaskStore.")
        self.memory = state_store or find_database_state_store(task_store) or FileStateStore(StateFile(agent))
        self.webhooks = WebhookSender(push_config_store, agent._broker.feed, self.memory) if push_config_store else None
        self.task_observers: PluginManager = sequential(self)  # Notified of updates that bypass the request handler.
        self._agent, self._executor = agent, executor
        self._store = task_store if isinstance(task_store, VersionedTaskStore) else LegacyTaskStoreAdapter(task_store)
        self._registry = executor.registry = TaskRegistry(self.memory)
        resumer = None
        if executor.is_resumable:
            context_builder = request_context_builder or SimpleRequestContextBuilder()
            resumer = TaskResumer(
                agent, executor, self._registry, self.memory, context_builder, self._create_task_writer
            )
        self._reaper = TaskReaper(agent, executor, self._registry, self._store, self._create_task_writer, resumer)
        self._validator = RequestValidator(
            executor,
            self._registry,
            self._store,
            self.memory,
            self.webhooks,
            max_streams=max_streams,
            quotas=quotas or Quotas(),
            context_id_generator=context_id_generator,
        )
        self._prefer_wait = PreferWaitHandler(self._store)
        self._background_tasks: list[asyncio.Task[None]] = []

    def start(self) -> None:
        """Start the background tasks that time tasks out and recover a dead worker's. The first request also does."""
        if not self._background_tasks or self._background_tasks[0].done():
            self._registry.assign_worker_id()
            # Each has its own task, so that a slow one does not delay the heartbeat.
            operations = (
                self._supervise_tasks,
                self._registry.register_worker,
                self.webhooks and self.webhooks.remove_revoked_bindings,
            )
            self._background_tasks = [
                asyncio.create_task(_run_periodically(operation), context=contextvars.Context())
                for operation in operations
                if operation
            ]

    async def aclose(self) -> None:
        """Stop the background tasks, and unregister this worker."""
        for task in self._background_tasks:
            task.cancel()
        await asyncio.gather(*self._background_tasks, return_exceptions=True)
        await self._reaper.aclose()
        await self._executor.aclose()
        await self._registry.unregister_worker()
        await self._agent._stop_background_tasks()

    async def before_handler_run(self, request: ServerRequest) -> None:
        get_token_source(request.context).cancel_lease_refresh()  # An execution takes its own lease.
        if self._executor.is_resumable and not self._background_tasks:
            log.warning(
                "No interrupted task was resumed before this request, because the app's lifespan has not run. "
                "If the app is mounted in another, pass `lifespan=app.lifespan` to that one."
            )
        self.start()

    async def wrap_server_call(self, request: ServerRequest, call: Call) -> Any:
        """a2a-sdk calls this once for a request, or once for each event of a stream."""
        state = get_request_state(request.context)
        try:
            if not state.is_validated:
                state.is_validated = True
                state.replacement_call = await self._validator.validate_request(request)
            response = await (state.replacement_call or call)()
            if request.method == "send_message" and isinstance(response, Task):
                state.rollbacks.clear()  # The message has run, even if the wait fails.
                return await self._prefer_wait.wait_for_result(response, request.payload, request.context)
            if response is STREAM_END and request.method == "subscribe" and not state.replacement_call:
                return await self._continue_subscription(request)
            return response
        except Exception as error:
            while state.rollbacks:
                try:
                    await state.rollbacks.pop()()
                except StateUnavailable as rollback_error:
                    log.warning("A claim of a rejected request is left to expire: %s", rollback_error)
            chain_id = get_token_source(request.context).chain_id
            if isinstance(error, A2AError) and not isinstance(error, InternalError):
                # It is routine for a task to end just before its caller subscribes.
                if not (request.method == "subscribe" and "terminal state" in str(error)):
                    log_rejection(error, chain_id)
                raise
            raise InternalError(terminal_statuses.log_failure(error, chain_id)) from None

    async def after_handler_run(self, response: ServerResponse) -> None:
        if response.is_final:
            self._validator.release_resources(response.context)

    async def before_execution(self, request_context: RequestContext) -> None:
        context, task_id = request_context.call_context, request_context.task_id or ""
        configuration = request_context.configuration
        if self.webhooks and configuration and configuration.HasField("task_push_notification_config"):
            config = configuration.task_push_notification_config
            await self.webhooks.bind(task_id, config, get_token_source(context).hop, get_owner(context))
        deduplicator = get_request_state(context).deduplicator
        if deduplicator and self._executor.is_resumable:
            deduplicator.has_run = True  # The executor records the outcome, once the task can be resumed.
        elif deduplicator:
            await deduplicator.record_outcome(task_id)

    async def after_execution(self, request_context: RequestContext, error: BaseException | None) -> None:
        _release_reservation(request_context.call_context)

    async def on_execution_event(self, request_context: RequestContext, event: Event) -> None:
        deduplicator = get_request_state(request_context.call_context).deduplicator
        if deduplicator and isinstance(event, Message):
            await deduplicator.record_outcome(event)

    async def on_task_event(self, info: TaskEventInfo) -> None:
        _release_reservation(info.context)  # The stored task now holds the message.
        self._prefer_wait.observe_task(info.task)
        if info.to_state in TERMINAL_TASK_STATES:
            await self._executor.release_task(info.task_id)

    async def _continue_subscription(self, request: ServerRequest) -> Any:
        """a2a-sdk ends a subscription when its task leaves this worker's memory, though the task may be open."""
        task_id, context = request.payload.id, request.context
        if self._executor.has_execution(task_id) or await self._registry.get_entry(task_id) is None:
            return STREAM_END
        call = create_stream_call(task_polling.poll_task_events(self._store, task_id, context))
        get_request_state(context).replacement_call = call
        return await call()

    async def _supervise_tasks(self) -> None:
        self._executor.expire_executions()
        for execution in self._executor.evict_idle_executions():
            execution.redirect_events(self._create_task_writer(build_call_context(execution.owner)))
            self._reaper.track_task(execution.state.task_id, execution.hop_id, execution.deadline)
        await self._reaper.reap_tasks()
        await self._agent._broker.feed.start()

    def _create_task_writer(self, context: ServerCallContext) -> TaskWriter:
        return TaskWriter(context, self._store, self.task_observers, self.webhooks)


def find_database_state_store(task_store: object) -> StateStore | None:
    if (task_table := get_task_table(task_store)) is None:
        return None
    engine, table_name = task_table
    return DatabaseStateStore(engine, f"{table_name}_guards")


def _release_reservation(context: ServerCallContext) -> None:
    if reservation := get_request_state(context).reservation:
        reservation.release()


async def _run_periodically(operation: Call) -> None:
    while True:
        try:
            with preserve_cancellation():
                await operation()
        except Exception as error:  # Another library's message may quote a stored value.
            description = error if isinstance(error, HopsealError) else type(error).__name__
            log.warning("Background task %s failed: %s", operation.__name__, description)
        await asyncio.sleep(TICK_SECONDS)
