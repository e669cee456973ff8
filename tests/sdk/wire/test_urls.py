"""URL validation, normalisation and comparison. No test opens a connection."""

import pytest

from hopseal.wire import urls

HOST = "https://a.example"


@pytest.mark.parametrize(
    "url", [f"{HOST}:1/a@b?c", "http://localhost:8400", "http://app.localhost", "http://127.0.0.2", "http://[::1]"]
)
def test_https_or_loopback_may_carry_credentials(url):
    assert urls.require_secure(url) == url


@pytest.mark.parametrize(
    ("url", "reason"),
    [
        ("http://localhost.example", "must be https"),
        ("http://notlocalhost", "must be https"),
        ("http://127.0.0.1.example", "must be https"),
        ("http://192.0.2.1", "must be https"),
        (f"{HOST}#", "fragment"),
        ("ftp://localhost", "absolute"),
        ("https:///path", "absolute"),
        (f"{HOST}:0", "absolute"),
        (f"{HOST}:65536", "absolute"),
        ("https://user@a.example", "absolute"),
        (f"{HOST}/a\\b", "absolute"),
        (f"{HOST}\n", "absolute"),
    ],
)
def test_insecure_or_malformed_url_is_rejected(url, reason):
    with pytest.raises(ValueError, match=reason):
        urls.require_secure(url)


@pytest.mark.parametrize(
    ("url", "origin"),
    [
        ("HTTPS://A.example:443/path", HOST),
        (f"{HOST}:80", f"{HOST}:80"),
        ("http://localhost:80", "http://localhost"),
        ("http://[::1]:443", "http://[::1]:443"),
    ],
)
def test_origin_matches_the_browser_serialization(url, origin):
    assert urls.get_origin(url) == origin


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("", "/"),
        ("/a?b c#d", "/a"),
        ("/a#b c?d", "/a"),
        ("/A//b/", "/A//b/"),
        ("/a/b/c/./../d", "/a/b/d"),
        ("/../../a", "/a"),
        ("/a/b/..", "/a/"),
        ("/a/b/.", "/a/b/"),
        ("/100%/%zz", "/100%/%zz"),
        ("/a/%2e%2E/b", "/b"),
        ("/%58%31%2d%5f%7e%2f%c3", "/X1-_~%2F%C3"),
    ],
)
def test_a_path_has_one_normal_form(path, expected):
    assert urls.normalise(HOST + path) == HOST + expected


@pytest.mark.parametrize("base", [f"{HOST}/pay", "https://A.example:443/pay/"])
def test_is_within_rejects_path_traversal_and_other_origins(base):
    inside = ["/pay", "/pay/", "/pay/tasks?next=%2F", "/other/../pay"]
    outside = ["", "/payroll", "/pay/../other", "/pay/%2e%2e", "/pay/..%2fother", "/pay/..%5cother", ":444/pay", "/ "]
    assert [suffix for suffix in inside + outside if urls.is_within(HOST + suffix, base)] == inside


@pytest.mark.parametrize(("path", "expected"), [("", ""), ("/", ""), ("/tenant/X/", "/tenant/X")])
def test_the_well_known_segment_goes_between_host_and_path(path, expected):
    assert urls.build_well_known_url(HOST + path, "name") == f"{HOST}/.well-known/name{expected}"
