# the llama suite on a current llama-server (builds it once, in about 20 minutes of processor time)
source scripts/llama.sh
use_llama_current
build release installable bin/statecache-llama
python -m pytest tests/suites/llama "$@"
