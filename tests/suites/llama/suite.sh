# statecache-llama before the real llama-server, on five random models and a real one (downloads llama.cpp and SmolLM2)
source scripts/llama.sh
use_llama
build release installable bin/statecache-llama
python -m pytest tests/suites/llama "$@"
