"""The users and agents that the database has a record of, whether or not the config still names them."""

from sqlalchemy import Connection, select
from sqlmodel import col

from hopseal_broker.rules import principals
from hopseal_broker.store.audit import reports
from hopseal_broker.store.engine import rows
from hopseal_broker.store.models import Chain, Pin, TokenRecord, User


def list_user_aliases(connection: Connection) -> dict[str, list[str | None]]:
    """Returns each user's email and display name, by principal."""
    recorded_principals = {
        *connection.scalars(select(col(Chain.principal)).distinct()),
        *reports.list_disabled_principals(connection),
    }
    aliases: dict[str, list[str | None]] = {
        principal: [] for principal in filter(principals.is_user, recorded_principals)
    }
    users = rows.fetch_rows(connection, User, select(rows.get_table(User)))
    return aliases | {user.principal: [user.email, user.name] for user in users}


def list_agent_ids(connection: Connection) -> set[str]:
    agent_ids = {
        name.partition("|")[2] for name in reports.list_disabled_principals(connection) if not principals.is_user(name)
    }
    for column in (col(Chain.starter), col(TokenRecord.audience), col(Pin.agent_id)):
        agent_ids.update(filter(None, connection.scalars(select(column).distinct())))
    return agent_ids
