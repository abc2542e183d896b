# the vLLM connector and tier, in engines of vLLM 0.32, on several ranks too (downloads vLLM, torch and SmolLM2; not in .ci/run)
use_statecache_python use_vllm
PYTHONPATH=$PYTHONPATH:$PWD/tests/engines python -m pytest tests/suites/vllm "$@"
