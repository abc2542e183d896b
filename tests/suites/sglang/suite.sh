# the SGLang back end, in a real engine on the CPU and through SGLang's host pools (downloads SGLang and torch; not in .ci/run)
use_statecache_python use_sglang
PYTHONPATH=$PYTHONPATH:$PWD/tests/engines:$PWD/bench/engines on_loopback python -m pytest tests/suites/sglang "$@"
