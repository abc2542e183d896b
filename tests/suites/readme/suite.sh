# the README's examples as written, the report's page, and the links in the docs (downloads torch, llama.cpp, SmolLM2 and Chromium)
source scripts/llama.sh
install_packages chromium fonts-dejavu-core libfaketime
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# The environment that writes GGUF files isn't the one with torch.
(
  use_llama
  ln -s "$(command -v llama-server)" "$work/llama-server"
  PYTHONPATH=$PYTHONPATH:tests/suites/llama python -c \
    'import models, pathlib, sys; models.write(pathlib.Path(sys.argv[1]), "dense")' "$work/model.gguf"
)
build release installable
use_statecache_python
README_SUITE_LLAMA_DIR=$work python -m pytest tests/suites/readme "$@"
