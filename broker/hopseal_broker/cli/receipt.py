"""`hopseal receipt`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from hopseal_broker.cli.options import DEFAULT_CONFIG, AsJson, ConfigFile
lazy from hopseal_broker.admin import formatting, receipts

app = typer.Typer(no_args_is_help=True, help="Verify receipts.")


@app.command("verify")
def verify_receipt(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A file that contains the receipt's JWT.")],
    jwks: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A copy of the broker's receipt_jwks_uri. By default, its database."),
    ] = None,
    passkey: Annotated[
        str | None,
        typer.Option(metavar="FINGERPRINT", help="The expected passkey, from the user's account page."),
    ] = None,
    as_json: AsJson = False,
    config_file: ConfigFile = DEFAULT_CONFIG,
) -> None:
    """Verify offline the broker's signature, and the passkey's signature over the amount, payee and path."""
    result = receipts.verify_receipt_file(file, jwks_file=jwks, config_file=config_file, expected_fingerprint=passkey)
    if not result.is_passkey_owner_verified:
        typer.echo("Only the broker attests that the passkey is this user's. To verify it, pass --passkey.", err=True)
    if as_json:
        typer.echo(json.dumps(result.claims, indent=2))
        return
    receipt = result.receipt
    fields = {
        "approval": receipt.id,
        "issuer": result.claims["iss"],
        "principal": receipt.principal,
        "chain": receipt.chain_id,
        "path": " → ".join(receipt.path),
        "redeemed": formatting.describe_details(receipt.details),
        "at": formatting.format_timestamp(receipt.redeemed_at),
        "passkey": result.passkey_fingerprint,
    }
    table = formatting.format_columns([(name, formatting.escape_text(value)) for name, value in fields.items()])
    typer.echo(f"Valid: the broker and the passkey both signed this.\n{table}")
