"""The fast segment decoder and the broker's signature cache give the same results as full verification."""

import jwt
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from jwt.utils import base64url_encode

from hopseal.wire import jose
from hopseal.wire.jose import InvalidToken, PrivateKey
from hopseal_broker.keys.caching_key_set import CachingKeySet


def decode_or_none(decoder, segment):
    try:
        return decoder._decode_base64url_segment(segment, "payload")
    except jwt.DecodeError:
        return None


@settings(max_examples=500, derandomize=True, database=None)
@given(st.binary().map(base64url_encode) | st.text("AQgw_-+/= \n!", max_size=9).map(str.encode) | st.binary())
@example(b"AA==")
@example(b"AB")
@example(b"AA=")
@example(b"AAAA\n")
def test_segment_decodes_exactly_as_in_pyjwt(segment):
    assert decode_or_none(jose._jws, segment) == decode_or_none(jwt.PyJWS, segment)


def test_cache_hit_requires_the_exact_token():
    key = PrivateKey.generate()
    keys = CachingKeySet([key.public])
    token, other_token = keys.sign(key, {"sub": "alice"}), keys.sign(key, {"sub": "mallory"})
    keys.verify(token)["sub"] = "changed by a caller"
    assert keys.verify(token) == {"sub": "alice"}
    with pytest.raises(InvalidToken, match="signature that does not match"):
        keys.verify(f"{other_token.rpartition('.')[0]}.{token.rpartition('.')[2]}")


def test_token_signed_with_a_key_outside_the_set_is_not_cached():
    keys = CachingKeySet([PrivateKey.generate().public])
    with pytest.raises(InvalidToken, match="signature that does not match"):
        keys.verify(keys.sign(PrivateKey.generate(), {"sub": "alice"}))


def test_cache_retains_the_newest_short_tokens_that_were_signed_or_verified():
    key = PrivateKey.generate()
    keys = CachingKeySet([key.public, PrivateKey.generate().public])
    keys.MAX_TOKENS = 2
    keys.MAX_TOKEN_LENGTH = len(key.sign({"n": 0}))
    keys.sign(key, {"n": 1})
    signed_token = keys.sign(key, {})
    verified_token = key.sign({"n": 3})
    keys.verify(verified_token)
    keys.verify(key.sign({"n": 10}))
    assert list(keys._payloads) == [signed_token, verified_token]
    keys.keys = ()
    assert keys.verify(verified_token) == {"n": 3}


def test_evicted_token_still_verifies():
    key = PrivateKey.generate()
    keys = CachingKeySet([key.public])
    keys.MAX_TOKENS = 2
    tokens = [keys.sign(key, {"n": index}) for index in range(5)]
    assert [keys.verify(token)["n"] for token in tokens] == [0, 1, 2, 3, 4]
    assert len(keys._payloads) == 2
