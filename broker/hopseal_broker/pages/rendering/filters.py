"""Template filters that format currencies, times and names."""

from datetime import UTC, datetime

from babel import numbers

from hopseal.wire.authorization_details import Details
from hopseal_broker.approvals.registry import create_handler
from hopseal_broker.config import Config
from hopseal_broker.rules import principals
from hopseal_broker.store.models import Approval, User

LOCALE = "en"
_RTL_MARK_REMOVAL = str.maketrans("", "", "\N{RIGHT-TO-LEFT MARK}\N{ARABIC LETTER MARK}")


def get_displayed_details(approval: Approval) -> Details:
    """What was asked for, or what was taken once a payment is redeemed."""
    asked = approval.requested_details
    if approval.redeemed_at is not None:
        return create_handler(asked).get_redeemed_details(approval)
    return asked


def get_currency_name(code: str) -> str:
    return numbers.get_currency_name(code, locale=LOCALE)


def format_duration(seconds: int) -> str:
    """Formats `seconds` without rounding, because it states how long a consent lasts."""
    parts = []
    for unit, size in (("day", 86400), ("hour", 3600), ("minute", 60), ("second", 1)):
        count, seconds = divmod(seconds, size)
        if count:
            parts.append(f"{count} {unit}" if count == 1 else f"{count} {unit}s")
    return " ".join(parts)


def format_countdown(seconds: int) -> str:
    """Formats the two largest units of `seconds`, rounded down. live.js has the same format."""
    minutes, seconds = divmod(seconds, 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days} {'day' if days == 1 else 'days'} {hours} h"
    if hours:
        return f"{hours} h {minutes} min"
    return f"{minutes} min {seconds} s"


def format_timestamp(seconds: int) -> str:
    """Formats `seconds` in UTC. timestamps.js converts the text to the device's time zone."""
    utc_time = datetime.fromtimestamp(seconds, UTC)
    return f"{utc_time.day} {utc_time:%b %Y, %H:%M} UTC"


def format_user_name(user: User, config: Config) -> str:
    """Returns the display name. Users choose their names at a provider, so the provider's name is appended."""
    realm, _, subject = user.principal.partition("|")
    if realm == principals.LOCAL:
        return subject
    provider = config.providers.get(realm)
    # The name shares a line with the provider's, which an invisible right-to-left mark would move in front of it.
    name = (user.name or user.email or subject).translate(_RTL_MARK_REMOVAL)
    return f"{name} ({(provider and provider.name) or realm})"
