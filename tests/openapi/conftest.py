from tests.broker.oauth.conftest import assert_errors_are_declared

__all__ = ["assert_errors_are_declared"]
