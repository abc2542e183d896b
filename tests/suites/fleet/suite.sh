# daemons that share a bucket of a real S3 server, through its faults (downloads SeaweedFS, torch and SmolLM2)
source scripts/conda.sh
use_conda weed seaweedfs=4.18
use_statecache_python
PYTHONPATH=$PYTHONPATH:$PWD/bench/engines python -m pytest tests/suites/fleet "$@"
