"""The proxy reaches its daemon over TLS, with a token."""

import pytest
from support import complete, reuse, store, tokens


@pytest.fixture
def identity(site):
    """The flags of one self-signed certificate, which both sides show and trust."""
    certificate, key = site.directory / "certificate.pem", site.directory / "key.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    site.run(*request.split(), "-out", certificate, "-keyout", key).check_returncode()
    return ("--tls-certificate", certificate, "--tls-key", key)


@pytest.fixture
def token(site):
    path = site.directory / "token"
    path.write_text("0123456789abcdef\n")
    return ("--token-file", path)


@pytest.fixture
def daemon(site, identity, token):
    config = site.directory / "statecache.toml"
    config.write_text("[namespaces.default]\nwrite = 'token-file:token'\n")
    flags = ("--config", config, *identity, "--tls-client-ca", identity[1])
    started = site.daemon("--listen", "127.0.0.1:0", *flags)
    site.address = started.until_logged(r"(tls://[0-9.:]+),")[1]
    return started


def test_state_travels_over_tls(start, identity, token):
    flags = ("--tls-ca", identity[1], *identity, *token)
    store(start(own=flags), tokens(0))
    assert reuse(store(start(own=flags), tokens(0))) == (199, 199)


def test_a_refusal_is_a_miss_that_names_its_cause(start, identity):
    proxy = start(own=("--tls-ca", identity[1]))
    assert reuse(complete(proxy, tokens(0))) == (0, 0)
    proxy.until_logged("a client certificate is required")


def test_a_missing_token_is_one_too(start, identity):
    proxy = start(own=("--tls-ca", identity[1], *identity))
    assert reuse(complete(proxy, tokens(0))) == (0, 0)
    proxy.until_logged("token is missing")
