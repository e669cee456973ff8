"""Hopseal on the official a2a-sdk. `serve` builds a complete server from the other exports."""

from importlib.util import find_spec

if not all(map(find_spec, ("a2a", "starlette", "sse_starlette"))):
    raise ImportError('hopseal.a2a needs the `a2a` extra. In a clone of Hopseal, run: pip install "./sdk[a2a]"')

lazy from hopseal.a2a.client.delegation import Delegation
lazy from hopseal.a2a.server.agent_card import card_modifier
lazy from hopseal.a2a.server.app import serve
lazy from hopseal.a2a.server.executor import Executor
lazy from hopseal.a2a.server.plugin import Plugin
lazy from hopseal.a2a.server.quotas import Quotas

__all__ = ["Delegation", "Executor", "Plugin", "Quotas", "card_modifier", "serve"]
