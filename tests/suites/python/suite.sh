# the Python package against a real daemon, with numpy and torch (downloads torch)
use_statecache_python
python -m pytest tests/suites/python "$@"
