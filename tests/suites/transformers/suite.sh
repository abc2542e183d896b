# the transformers adapter, on many families of random models and a real one (downloads torch and SmolLM2)
use_statecache_python
python -m pytest tests/suites/transformers "$@"
