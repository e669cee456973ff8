"""`hopseal backup` and `hopseal restore`."""

from pathlib import Path
from typing import Annotated

import typer

from hopseal_broker.cli.console import get_actor
from hopseal_broker.cli.options import DEFAULT_CONFIG, ConfigFile
from hopseal_broker.errors import OperatorError
lazy from hopseal_broker import config
lazy from hopseal_broker.admin import backups

_RECONCILED_MESSAGE = """\
Authority that the replaced database withdrew stays withdrawn. Its receipts and signing keys were copied.
Passkeys, push devices and connected accounts that were added after the backup must be added again."""
_UNRECONCILED_MESSAGE = """\
The replaced database was unavailable, so all later changes are undone. Before you start the broker:
  - Removed passkeys, push devices and connected accounts exist again. Repeat each `hopseal user invite --reset`,
    and ask users to check their account page.
  - Card pins are reverted. Repeat each `hopseal agent pin`.
  - Signing keys that were withdrawn are trusted again. Repeat `hopseal key rotate --now`.
  - Later receipts and audit entries are not in this database, though their payments were made.
  - Users and agents that were disabled are enabled again. Repeat each `hopseal user disable` and `agent disable`.
  - Proofs and client assertions that were used are accepted once more, until they expire."""


def create_backup(
    file: Annotated[Path, typer.Argument(metavar="FILE")], config_file: ConfigFile = DEFAULT_CONFIG
) -> None:
    """Copy a SQLite database to a new file, even while the broker runs."""
    broker_config = config.load(config_file)
    backups.create_backup(broker_config, file)
    typer.echo(f"Wrote {file}.")
    typer.echo(
        f"{broker_config.secret_file} is not in it, nor is the config. A restore needs both. "
        "Store the secret separately."
    )
    backups.record_backup(broker_config, file, actor=get_actor())


def restore_backup(
    file: Annotated[Path | None, typer.Argument(metavar="FILE")] = None,
    finish: Annotated[
        bool, typer.Option("--finish", help="Only revoke restored authority, after pg_restore or a snapshot.")
    ] = False,
    replaced_url: Annotated[
        str | None,
        typer.Option(
            "--replaced", metavar="URL", help="With --finish: the previous database, to keep its withdrawals."
        ),
    ] = None,
    config_file: ConfigFile = DEFAULT_CONFIG,
) -> None:
    """Replace a stopped broker's SQLite database with a backup, and revoke every chain and session in it."""
    if finish == (file is not None):
        raise OperatorError("Pass either a backup FILE or --finish.")
    if replaced_url is not None and not finish:
        raise OperatorError("--replaced requires --finish. `restore FILE` reads the database that it replaces.")
    broker_config = config.load(config_file)
    if file is None:
        result = backups.finish_restore(broker_config, actor=get_actor(), replaced_url=replaced_url)
    else:
        result = backups.restore_backup(broker_config, file, actor=get_actor())
    typer.echo(f"Restored. Chains revoked: {result.revoked_chain_count}.")
    typer.echo("Every open approval, session, invite, authorization code and queued notification was invalidated.")
    if result.replaced_file:
        typer.echo(f"The replaced database is retained as {result.replaced_file}.")
    typer.echo(_RECONCILED_MESSAGE if result.is_reconciled else _UNRECONCILED_MESSAGE)
