"""The directory endpoint: a callee's URL, keys and pinned card. Keys in the callee's own card are not trusted."""

import json
import logging

from hopseal.http.responses import FetchError
from hopseal_broker.errors import TemporarilyUnavailable
from hopseal_broker.oauth import paths
from hopseal_broker.oauth.declarations import EndpointDeclaration
from hopseal_broker.oauth.parameters import read_target
from hopseal_broker.oauth.request import AgentRequest, ResponseBody
from hopseal_broker.rules.downscoping import get_edge_scopes, require_target
from hopseal_broker.rules.parameters import AUDIENCE, RESOURCE, index_by_name
from hopseal_broker.store.oauth import card_pins

log = logging.getLogger(__name__)


async def look_up_agent(request: AgentRequest) -> ResponseBody:
    broker = request.broker
    target = require_target(read_target(request))
    get_edge_scopes(broker.config, request.agent_id, target)  # Raises unless the caller has an edge to it.
    await request.consume_credentials()  # A replayed request must not cause a fetch.
    callee = broker.config.agents[target]
    try:
        keys = (await broker.agent_keys.get_keys(target)).keys
    except FetchError as error:
        log.warning("Could not get the keys of %s: %s", target, error)
        if not callee.unsigned_card:
            description = f"The keys at agents.{target}.jwks_uri could not be fetched. Try again."
            raise TemporarilyUnavailable(description) from None
        keys = ()
    # Read from the database, since this worker's cache may be older than that of the worker that issued the hop.
    pin = await broker.store.read(card_pins.get_pin, target)
    response: ResponseBody = {
        "agent_id": target,
        "url": callee.url,
        "keys": [{**key.jwk, "kid": key.kid or key.thumbprint} for key in keys],
        "signed_card": not callee.unsigned_card,
    }
    if pin:
        response["pin"] = json.loads(pin.card)
        response["card_pin"] = pin.digest
    return response


ENDPOINT = EndpointDeclaration(
    path=paths.DIRECTORY,
    handler=look_up_agent,
    summary="Get a callee's keys and pinned card",
    description="The caller must have an edge to the callee. Send resource or audience.",
    parameters=index_by_name(RESOURCE, AUDIENCE),
)
