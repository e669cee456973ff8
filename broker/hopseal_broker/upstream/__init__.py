"""Clients of OpenID providers and of third-party OAuth servers."""

from hopseal_broker.upstream.oidc_provider import OidcProvider

__all__ = ["OidcProvider"]
