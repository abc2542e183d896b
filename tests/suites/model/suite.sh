# real models resume after a SIGKILL of the daemon (downloads torch and distilgpt2)
# shellcheck disable=SC2154  # common.sh sets programs
build release "${programs[@]}"
use_torch
python -m pytest --capture=no tests/suites/model "$@"
