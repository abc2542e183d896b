# KV events of vLLM and SGLang, against NVIDIA Dynamo's indexer (downloads all three, and torch; not in .ci/run)
STATECACHE_INDEXER_PYTHON=$(use_python "$PWD/scripts/requirements-dynamo.txt" --no-deps && command -v python)
export STATECACHE_INDEXER_PYTHON
for engine in vllm sglang; do
  (
    use_statecache_python "use_${engine/vllm/vllm_current}"
    export PYTHONPATH=$PYTHONPATH:$PWD/tests/engines:$PWD/tests/suites/$engine
    on_loopback python -m pytest "tests/suites/events/test_$engine.py" "$@"
  )
done
