# the Helm chart against real daemons, and the Grafana dashboard's queries against a real Prometheus (downloads Helm, Prometheus, SeaweedFS and Valkey)
# shellcheck disable=SC2154  # common.sh sets root and programs
source scripts/conda.sh
use_conda helm kubernetes-helm=4.2.0
use_conda prometheus prometheus=2.34.0
use_conda weed seaweedfs=4.18
use_conda valkey-server valkey-server=9.1.0
install_packages openssl
build release "${programs[@]}"
use_python "$root/scripts/requirements-deploy.txt" --no-deps
PATH=$root/build/release/bin:$PATH PYTHONPATH=$root/bench/engines python -m pytest tests/suites/deploy "$@"
