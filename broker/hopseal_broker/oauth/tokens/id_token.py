"""ID tokens, for clients that request `scope=openid`. They grant nothing at the broker or at an agent."""

from hopseal_broker.oauth.request import AgentRequest


def sign_id_token(request: AgentRequest, principal: str, *, auth_time: int | None, nonce: str | None = None) -> str:
    now = int(request.now)
    claims = {
        "sub": principal,
        "aud": request.agent_id,
        "iat": now,
        "exp": now + request.broker.config.hop_seconds,
        "auth_time": auth_time,
        "nonce": nonce,
    }
    return request.broker.keys.sign("JWT", {name: value for name, value in claims.items() if value is not None})
