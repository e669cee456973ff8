"""A callee's signature over the artifacts of a completed task. On the wire it is the metadata field `seal`."""

from collections.abc import Iterable

from a2a.types import Artifact, Task
from google.protobuf import json_format

from hopseal.a2a.compatibility import CanonicalizationError, canonicalize
from hopseal.errors import DelegationFailed
from hopseal.wire import jose
from hopseal.wire.constants import CONSENT_EXTENSION

ARTIFACT_SIGNATURE_TYP = "artifacts+jwt"

SERIALIZATION_ERRORS = (ValueError, CanonicalizationError, json_format.Error)  # For example, on NaN.


def get_artifact_signature(task: Task) -> str:
    """Return the unverified JWT, or an empty string if `task` has none."""
    extension_data = task.metadata.fields.get(CONSENT_EXTENSION)
    if extension_data is None:
        return ""
    signature = extension_data.struct_value.fields.get("seal")
    return "" if signature is None else signature.string_value


def verify_artifact_signature(
    task: Task, chain_id: str, url: str, keys: jose.KeySet | None, *, is_v0_3: bool = False
) -> None:
    """Raise DelegationFailed unless one of `keys` signed the artifacts of `task` for this task and `chain_id`.

    `keys` is None for an agent with `unsigned_card`. With `is_v0_3`, `task` is reduced in place to the signed fields.
    """
    if keys is None:
        return
    signature = get_artifact_signature(task)
    if not signature:
        raise DelegationFailed(f"The task at {url} completed with no signature on its artifacts.")
    try:
        jose.require_type(signature, ARTIFACT_SIGNATURE_TYP)
        claims = keys.verify(signature)
        if is_v0_3:
            _reduce_to_v0_3(task.artifacts)
        digest = _compute_digest(task.artifacts)
    except jose.InvalidToken as error:
        raise DelegationFailed(error.describe(f"artifact signature from {url}")) from None
    except SERIALIZATION_ERRORS:
        raise DelegationFailed(f"The artifacts from {url} cannot be serialized as canonical JSON.") from None
    if claims.get("task_id") != task.id:
        raise DelegationFailed(f"The artifact signature from {url} is for another task.")
    if claims.get("txn") != chain_id:
        raise DelegationFailed(
            f"The artifact signature from {url} is for another chain, where this messageId may have run already."
        )
    digest_claim = "digest_v0_3" if is_v0_3 and "digest_v0_3" in claims else "digest"
    if claims.get(digest_claim) != digest:
        raise DelegationFailed(f"The artifact signature from {url} is for other artifacts.")


def build_signature_claims(task: Task, chain_id: str) -> dict[str, str]:
    claims = {"task_id": task.id, "txn": chain_id, "digest": _compute_digest(task.artifacts)}
    reduced = Task(artifacts=task.artifacts)
    _reduce_to_v0_3(reduced.artifacts)
    if reduced.artifacts != task.artifacts:
        claims["digest_v0_3"] = _compute_digest(reduced.artifacts)
    return claims


def _reduce_to_v0_3(artifacts: Iterable[Artifact]) -> None:
    """Clear what A2A 0.3 cannot carry: a name or media type outside a file, and the presence of empty metadata."""
    for artifact in artifacts:
        if not artifact.metadata.fields:
            artifact.ClearField("metadata")
        for part in artifact.parts:
            if not part.metadata.fields:
                part.ClearField("metadata")
            if part.WhichOneof("content") in ("text", "data"):
                part.filename = part.media_type = ""


def _compute_digest(artifacts: Iterable[Artifact]) -> str:
    return jose.compute_digest(canonicalize([json_format.MessageToDict(artifact) for artifact in artifacts]))
