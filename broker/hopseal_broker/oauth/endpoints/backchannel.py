"""The CIBA backchannel authentication endpoint (CIBA Core §7), at which an agent requests an approval."""

from hopseal.wire.jose import ExpiredToken, InvalidToken
from hopseal.wire.tokens import Notice
from hopseal_broker.approvals import checks, current_policy, service
from hopseal_broker.errors import ExpiredLoginHintToken, InvalidRequest
from hopseal_broker.oauth.request import AgentRequest, ResponseBody
from hopseal_broker.oauth.subject_tokens import local
from hopseal_broker.rules import downscoping
from hopseal_broker.rules.authorization_details import read_details
from hopseal_broker.rules.forms import Form

POLL_INTERVAL = 1


async def request_approval(request: AgentRequest) -> ResponseBody:
    config = request.broker.config
    form = request.form
    source = _read_login_hint_token(request)
    await current_policy.check_chain_grant(request.broker, source, source.path, error_class=InvalidRequest)
    details = read_details(form)
    checks.validate_request(config, source, details)
    approval_request = service.ApprovalRequest(
        source=source,
        asker=request.agent_id,
        details=details,
        binding_message=form.get("binding_message"),
        request_key=form.get("request_key"),
        requested_seconds=_parse_requested_expiry(form),
        wants_id_token=downscoping.is_id_token_requested(form.get("scope")),
    )
    approval, auth_req_id = await service.request_approval(config, request, approval_request, now=request.now)
    notice = Notice(
        chain_id=approval.chain_id,
        approval_id=approval.id,
        state=details.state,
        asker=approval.asker,
        url=config.url(f"/approvals/{approval.id}"),
        expires_at=approval.expires_at,
    )
    return {
        "auth_req_id": auth_req_id,
        "expires_in": max(approval.expires_at - int(request.now), POLL_INTERVAL),
        "interval": POLL_INTERVAL,
        "notice": request.broker.keys.sign(Notice.typ, notice.to_claims()),
        "approval_state": approval.compute_state(request.now),
    }


def _read_login_hint_token(request: AgentRequest) -> downscoping.Token:
    # The approver is always the chain's principal, so no parameter may name a user.
    if request.form.keys() & {"login_hint", "id_token_hint"}:
        raise InvalidRequest("The only hint accepted is login_hint_token, with your inbound token or your lease.")
    token = request.form["login_hint_token"]
    try:
        return local.read_source(request, token, local.get_token_kind(token))
    except ExpiredToken as error:
        raise ExpiredLoginHintToken(
            f"{error.describe('login_hint_token')} Use a lease, which has a longer lifetime."
        ) from None
    except InvalidToken as error:
        raise InvalidRequest(error.describe("login_hint_token")) from None


def _parse_requested_expiry(form: Form) -> int | None:
    if "requested_expiry" not in form:
        return None
    return int(form["requested_expiry"])
