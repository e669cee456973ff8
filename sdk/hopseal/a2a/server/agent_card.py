"""Adds Hopseal's security scheme and extension to an agent's card, and signs it."""

from collections.abc import Awaitable, Callable, Iterable

from a2a.types import AgentCard

from hopseal.a2a.protocol import card_signatures
from hopseal.client.agent import Agent
from hopseal.wire import jose
from hopseal.wire.constants import CONSENT_EXTENSION
from hopseal.wire.scopes import format_scope

SCHEME = "hopseal"


def card_modifier(
    agent: Agent, *, scopes: Iterable[str] = (), resume: bool = False
) -> Callable[[AgentCard], Awaitable[AgentCard]]:
    """Create the card modifier for a2a-sdk's `create_agent_card_routes`.

    Args:
        agent: The agent whose key signs the card.
        scopes: The scopes that the card requires for every operation.
        resume: Declare that tasks survive a restart, so that callers wait for this agent.

    Returns:
        An async function that returns a signed copy of a card, with Hopseal's security scheme and extension.
    """
    required = format_scope(scopes).split()
    cached_input = cached_output = b""

    async def modify(original: AgentCard) -> AgentCard:
        nonlocal cached_input, cached_output
        # Signing again would cost a signature for each anonymous request, and give callers new bytes to verify.
        serialized = original.SerializeToString(deterministic=True)
        if serialized != cached_input or not cached_output:
            signed_card = await build_signed_card(original)
            cached_input, cached_output = serialized, signed_card.SerializeToString()
        return AgentCard.FromString(cached_output)

    async def build_signed_card(original: AgentCard) -> AgentCard:
        card = AgentCard()
        card.CopyFrom(original)
        scheme = card.security_schemes[SCHEME].oauth2_security_scheme
        scheme.description = "A Hopseal hop, sent under the DPoP scheme with a proof (RFC 9449)."
        scheme.oauth2_metadata_url = agent._broker.metadata_url
        flow = scheme.flows.authorization_code
        flow.authorization_url = await agent._broker.get_endpoint_url("authorization_endpoint")
        flow.token_url, flow.pkce_required = await agent._broker.get_endpoint_url("token_endpoint"), True
        flow.scopes.update(
            dict.fromkeys(required, "Required for every operation") or {"openid": "Optional: an ID token"}
        )
        # Requirements are alternatives, and the middleware requires a hop for each of them.
        for requirement in card.security_requirements or [card.security_requirements.add()]:
            requirement.schemes[SCHEME].list[:] = required
        if all(extension.uri != CONSENT_EXTENSION for extension in card.capabilities.extensions):
            extension = card.capabilities.extensions.add(uri=CONSENT_EXTENSION)
            extension.description = "A task that waits for the user's approval says so with the broker's notices."
            extension.params.update({"issuer": agent.issuer, "resource": agent.url, "dpop_algs": [*jose.ALGORITHMS]})
        for extension in card.capabilities.extensions:
            if extension.uri == CONSENT_EXTENSION and resume:  # Omitted when false, so that earlier pins still match.
                extension.params["resumes"] = True
        card_signatures.sign_card(card, agent.key)
        # Only this scheme may be left out of a signature: its URLs follow from the extension's signed `issuer`.
        if set(card.security_schemes) == {SCHEME}:
            card_signatures.sign_without_schemes(card, agent.key)
        return card

    return modify
