# the LMCache plug-ins, in real LMCache and under vLLM on the CPU (downloads both, torch and SmolLM2; not in .ci/run)
use_statecache_python use_vllm
python -m pytest tests/suites/lmcache "$@"
