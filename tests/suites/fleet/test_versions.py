"""A bucket that keeps versions, where a plain delete only hides an object."""

import copy
from xml.etree import ElementTree

import pytest
from proxy import s3_error
from states import BLOCK, put, restore, text

import statecache as sc

REMOVALS = {
    "clear": ["clear", "--all"],
    "evict": ["evict", "--writer", "bad"],
    "gc": ["gc", "--max-size", "0"],
}


@pytest.fixture(scope="module")
def server(server):
    versioned = copy.copy(server)
    versioned.bucket = "versioned"
    setting = b"<VersioningConfiguration><Status>Enabled</Status></VersioningConfiguration>"
    assert server.request("PUT", "/versioned")[0] == 200
    assert server.request("PUT", "/versioned", setting, {"versioning": ""})[0] == 200
    return versioned


def versions(fleet):
    """The keys of the first page of versions and delete markers, but for those of manifests."""
    query = {"versions": "", "prefix": f"{fleet.prefix}/data/"}
    status, page = fleet.server.request("GET", "/versioned", query=query)
    assert status == 200
    keys = [key.text for key in ElementTree.fromstring(page).findall("*/{*}Key")]
    return [key for key in keys if not key.endswith("/manifest")]


@pytest.mark.parametrize("words", REMOVALS.values(), ids=REMOVALS)
def test_no_version_is_left(fleet, server, words):
    node = fleet.node()
    put(node.client(name="bad"), text(200))
    node.settle()
    replaced, hidden, *_ = fleet.objects("b")
    server.put(replaced, server.get(replaced))
    server.delete(hidden)
    foreign = f"{fleet.prefix}/data/notes.txt"
    server.put(foreign, b"first")
    server.put(foreign, b"second")
    assert len(versions(fleet)) == 4 + 2 + 2
    status, said = node.cli(*words)
    assert status == 0, said
    assert versions(fleet) == [foreign] * 2


def test_current_objects_stay_and_a_page_is_not_the_end(fleet):
    node = fleet.node()
    put(node.client(name="bad"), text(520 * BLOCK))
    put(node.client(), text(200, 1))
    node.settle()
    assert node.admin.evict(writer="bad")["bucket"]["error"] is None
    assert len(versions(fleet)) == 4
    assert restore(fleet.node().client(), text(200, 1)) == 200


@pytest.mark.parametrize("denied", ["versions=", "versionId="])
@pytest.mark.parametrize("words", REMOVALS.values(), ids=REMOVALS)
def test_versions_that_cannot_be_deleted_are_a_failure(fleet, proxy, words, denied):
    node = fleet.node(proxy)
    put(node.client(name="bad"), text(BLOCK))
    node.settle()
    proxy.spoil(lambda _: s3_error(403, "AccessDenied"), lambda request: denied in request.target)
    status, said = node.cli(*words)
    assert (status, "s3:DeleteObjectVersion" in said, "AccessDenied" in said) == (3, True, True)
    other = fleet.node(proxy)
    if words[0] != "gc":
        with pytest.raises(sc.Error, match="keeps versions"):
            other.admin.gc()
    proxy.heal()
    fleet.node().admin.gc()
    assert versions(fleet) == []
