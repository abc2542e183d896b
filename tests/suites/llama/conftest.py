import models
import pytest
from llama_programs import Site

pytest.register_assert_rewrite("support")
from support import NO_OWN_CACHE, SMALL  # noqa: E402


@pytest.fixture(scope="session")
def gguf_files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")
    return {family: models.write(directory / f"{family}.gguf", family) for family in models.FAMILIES}


@pytest.fixture
def family():
    """Tests override this by parametrizing it."""
    return "dense"


@pytest.fixture
def model(gguf_files, family):
    return gguf_files[family]


def ending_of(log):
    """With all of the proxy's warnings, which the servers' lines would bury."""
    return "\n".join([*(line for line in log[:-2500].splitlines() if "llama warning" in line), log[-2500:]])


@pytest.fixture
def site():
    with Site() as started:
        yield started
        # pytest shows these when a test fails.
        for process in started.processes:
            print(f"--- {' '.join(process.child.args)}\n{ending_of(process.log)}")


@pytest.fixture
def daemon(site):
    return site.daemon()


@pytest.fixture
def start(site, daemon, model):
    """Starts a proxy that supervises servers with those flags. `own` has the proxy's flags."""

    def started(*flags, replicas=1, own=(), model=model, **options):
        server = ["llama-server", "-m", model, *SMALL, *flags]
        return site.proxy(*own, "--replicas", replicas, "--", *server, **options)

    return started


@pytest.fixture
def start_bare(site, model):
    def started(*flags, model=model, port=0):
        return site.server("-m", model, *SMALL, "-np", 1, *NO_OWN_CACHE, *flags, port=port)

    return started


@pytest.fixture
def bare(start_bare):
    return start_bare()


@pytest.fixture
def start_usual(site, model):
    """Starts a server as its users run it without the proxy, with its own caches on."""
    return lambda *flags, model=model: site.server("-m", model, *SMALL, *flags)


@pytest.fixture(scope="session")
def is_current(gguf_files):
    """Whether the llama-server on PATH writes slot files of a version after 2."""
    with Site() as site:
        server = site.server("-m", gguf_files["dense"], *SMALL, "--slot-save-path", site.directory)
        server.ok("/slots/0?action=save", {"filename": "empty"})
        return (site.directory / "empty").read_bytes()[4] > 2


@pytest.fixture
def repeat_hit(is_current, family):
    """The hit on a stored prompt of 200 tokens. A current server's checkpoint is 4 before the end."""
    return 196 if is_current and family in ("recurrent", "hybrid", "mrope") else 199


@pytest.fixture
def needs_current(is_current):
    if not is_current:
        pytest.skip("it needs a llama-server that writes slot files of version 4")


@pytest.fixture
def slot_dir(site):
    directory = site.directory / "slots"
    directory.mkdir()
    return directory


@pytest.fixture
def start_upstream(start_bare, slot_dir):
    return lambda *flags, **options: start_bare("--slot-save-path", slot_dir, *flags, **options)


@pytest.fixture
def join(site, daemon, slot_dir):
    """Starts a proxy before servers that are running."""

    def joined(*servers, own=(), **options):
        upstreams = [word for server in servers for word in ("--upstream", server.url)]
        return site.proxy(*upstreams, "--slot-dir", slot_dir, *own, **options)

    return joined
