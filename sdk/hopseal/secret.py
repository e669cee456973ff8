"""Wrappers that keep private values out of logs, prompts and tasks."""

from collections.abc import Callable, Mapping
from typing import NoReturn


class Secret:
    """A private value that is omitted from `repr` and `str`, and cannot be copied or pickled.

    Call `reveal()` to get the value, at the point where it is used.
    """

    __slots__ = ("reveal",)

    def __init__(self, value: str) -> None:
        # Stored in a closure, because a serializer or a debugger would show an attribute.
        self.reveal: Callable[[], str] = lambda: value

    def __repr__(self) -> str:
        return "<Secret>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("A Secret cannot be copied or pickled. Call reveal() where the value is used.")


class AccountToken(Secret):
    """An access token for the user's account at a third party.

    Attributes:
        members: The other members of the token response, such as `scope` and `instance_url`.
    """

    __slots__ = ("members",)

    def __init__(self, secrets: Mapping[str, Secret]) -> None:
        super().__init__(secrets["access_token"].reveal())
        self.members: Mapping[str, str] = {
            name: value.reveal() for name, value in secrets.items() if name != "access_token"
        }
