"""The proxy reaches its daemon over TLS."""

import pytest
from support import reuse, store, tokens


@pytest.fixture
def identity(site):
    """The flags of one self-signed certificate, which both sides show and trust."""
    certificate, key = site.directory / "certificate.pem", site.directory / "key.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    site.run(*request.split(), "-out", certificate, "-keyout", key).check_returncode()
    return ("--tls-certificate", certificate, "--tls-key", key)


@pytest.fixture
def daemon(site, identity):
    started = site.daemon("--listen", "127.0.0.1:0", *identity, "--tls-client-ca", identity[1])
    site.address = started.until_logged(r"(tls://[0-9.:]+),")[1]
    return started


def test_state_travels_over_tls(start, identity):
    flags = ("--tls-ca", identity[1], *identity)
    store(start(own=flags), tokens(0))
    assert reuse(store(start(own=flags), tokens(0))) == (199, 199)


def test_a_refusal_is_a_miss_that_names_its_cause(start, identity):
    proxy = start(own=("--tls-ca", identity[1]))
    assert reuse(store(proxy, tokens(0))) == (0, 0)
    proxy.until_logged("a client certificate is required")
