"""Schema migrations."""

from pathlib import Path

from sqlalchemy import Connection, inspect
lazy from alembic import command  # It imports Mako, Pygments and every SQL dialect, and most starts need none.
lazy from alembic.config import Config
lazy from alembic.script import ScriptDirectory
lazy from alembic.util import CommandError

from hopseal_broker.errors import OperatorError

HEAD = "0010"  # The latest revision in versions/, so that a current database is known without Alembic.


def reject_foreign_tables(table_names: set[str]) -> None:
    """Other programs use Alembic too, so its table alone identifies nothing."""
    if table_names and not table_names >= {"alembic_version", "chains", "signing_keys"}:
        raise OperatorError(
            "The database is not a Hopseal database: it holds another program's tables. "
            "Name Hopseal's own, or an empty one, in the config's `database` (or HOPSEAL_DATABASE)."
        )


def require_known_revision(connection: Connection) -> None:
    revision = connection.exec_driver_sql("SELECT version_num FROM alembic_version").scalar()
    if revision not in {script.revision for script in ScriptDirectory(Path(__file__).parent).walk_revisions()}:
        raise OperatorError(f"The database was made by a later Hopseal (schema {revision!r}). Upgrade this one.")


def is_current(connection: Connection) -> bool:
    if not inspect(connection).has_table("alembic_version"):
        return False
    return connection.exec_driver_sql("SELECT version_num FROM alembic_version").scalars().all() == [HEAD]


def upgrade(connection: Connection) -> None:
    """Migrates to HEAD. `connection` must hold the write lock."""
    alembic_config = Config(attributes={"connection": connection})
    alembic_config.set_main_option("script_location", "hopseal_broker.store:migrations")
    try:
        command.upgrade(alembic_config, "head")
    except CommandError as error:
        raise OperatorError(f"The database was made by a later Hopseal. Upgrade this one. ({error})") from None
