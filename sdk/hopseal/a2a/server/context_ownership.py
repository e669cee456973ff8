"""A `contextId` belongs to the first (principal, calling agent) that uses it."""

import base64
import hashlib
import secrets

from a2a.server.id_generator import IDGenerator, IDGeneratorContext
from a2a.types import Message
from a2a.utils.errors import InvalidParamsError

from hopseal.a2a.server.quotas import QuotaEnforcer
from hopseal.server.state_store import NEVER_EXPIRES, Owner, StateStore
from hopseal.wire.jose import compute_digest

# A generated ID is a prefix, a random part and a digest of both with the owner. It fills a2a-sdk's column of 36.
_STEM_LENGTH, _ID_LENGTH = 18, 36
_PREFIX = "hs2-"  # Only lower-case letters, digits and dashes follow, which frameworks accept as a session ID.
_FORMAT_1_PREFIX = "hs1."  # Clients and stored tasks still hold such IDs.


async def assign_or_verify_context_id(
    message: Message, owner: Owner, state_store: StateStore, quotas: QuotaEnforcer, generator: IDGenerator | None = None
) -> None:
    """Give a message without a context a new one. Raise InvalidParamsError if its context is not `owner`'s."""
    if not message.context_id:
        if generator is None:
            stem = (_PREFIX + _encode_base32(secrets.token_bytes(10)))[:_STEM_LENGTH]
            message.context_id = _append_owner_digest(stem, owner)
            return
        message.context_id = generator.generate(IDGeneratorContext())
    context_id, max_length = message.context_id, state_store.max_context_id_length
    if len(context_id) > max_length or not context_id.isprintable():
        raise InvalidParamsError(f"A contextId has at most {max_length} characters, all printable.")
    if context_id.startswith((_PREFIX, _FORMAT_1_PREFIX)):
        is_owned = context_id == _append_owner_digest(context_id[:_STEM_LENGTH], owner)
    else:
        is_owned = await _claim_context(compute_digest(context_id), owner, state_store, quotas)
    if not is_owned:
        raise InvalidParamsError("This contextId is not available to you. Leave it out to get a new one.")


async def _claim_context(key: str, owner: Owner, state_store: StateStore, quotas: QuotaEnforcer) -> bool:
    if await state_store.get("context", key) is None:
        # These entries never expire. They have an account of their own, so that they cannot block other requests.
        account = Owner(f"contexts of {owner.display_name}", f"contexts of {owner.calling_agent}")
        if quota_name := await quotas.find_exceeded_quota(account):
            raise InvalidParamsError(
                f"The contextIds that you chose have reached the quota {quota_name}. Leave it out to get a new one."
            )
        await state_store.claim("context", key, owner.display_name, NEVER_EXPIRES, account)
    return await state_store.get("context", key) == owner.display_name


def _append_owner_digest(stem: str, owner: Owner) -> str:
    text = f"{stem} {owner.display_name}"
    is_format_1 = stem.startswith(_FORMAT_1_PREFIX)
    owner_digest = compute_digest(text) if is_format_1 else _encode_base32(hashlib.sha256(text.encode()).digest())
    return (stem + owner_digest)[:_ID_LENGTH]


def _encode_base32(data: bytes) -> str:
    return base64.b32encode(data).decode().lower()
