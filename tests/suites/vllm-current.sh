# the vLLM connector and tier, in whole engines of vLLM's newest release on the CPU (downloads two vLLMs and torch)
use_statecache_python use_vllm_current
PYTHONPATH=$PYTHONPATH:$PWD/tests/engines python -m pytest tests/suites/vllm/test_{releases,parts,scheduling,server,tier,hints,models,sparse,rope}.py "$@"
