"""Fails a test in which an endpoint responds with an error that its declaration does not list."""

import pytest

from hopseal_broker.oauth.declarations import EndpointDeclaration


@pytest.fixture(autouse=True)
def assert_errors_are_declared(monkeypatch):
    undeclared_errors = []
    is_declared_error = EndpointDeclaration.is_declared_error

    def record_if_undeclared(declaration, error):
        is_declared = is_declared_error(declaration, error)
        if not is_declared:
            undeclared_errors.append((declaration.path, error.status, error.build_body()))
        return is_declared

    monkeypatch.setattr(EndpointDeclaration, "is_declared_error", record_if_undeclared)
    yield
    assert not undeclared_errors
