# the vLLM connector, in real engines on the CPU back end (downloads vLLM, torch and SmolLM2; not in .ci/run)
use_statecache_python use_vllm
python -m pytest tests/suites/vllm "$@"
