# The half of clean_root.sh that runs in the clean root.
# shellcheck source=tests/suites/packaging/checks.sh
source /src/tests/suites/packaging/checks.sh
cd /src || exit
for program in g++ cmake python3 git; do
  ! command -v $program || fail "the root isn't clean: it has $program"
done

./dev run --log-level warning >/tmp/run.log 2>&1 &
until build/release/bin/statecache status >/dev/null 2>&1; do
  kill -0 $! || fail "./dev run ended: $(tail -n 40 /tmp/run.log)"
  sleep 1
done
round_trip examples/first-hit /tmp build/release/bin/statecache
expect "" build/release/bin/statecache shutdown
wait $!
echo "./dev run got a hit"

./dev test >/tmp/test.log 2>&1 || fail "./dev test said: $(tail -n 60 /tmp/test.log)"
grep -a 'tests passed' /tmp/test.log

# check_install ENVIRONMENT PACKAGE: runs outside the checkout.
check_install() (
  python3 -m venv "$1"
  expect "" "$1/bin/pip" install "$2"
  cd /tmp || exit
  PATH=$1/bin:$PATH python /src/tests/suites/wheel/check_installed.py /src/examples/first-hit
  echo "pip install $2 got a hit"
)

expect "" ./dev wheel
check_install /tmp/from-wheel build/wheel/*.whl

expect "" apt-get install -y -qq --no-install-recommends git
# These only let ccache share the checkout's objects. pip clones into TMPDIR.
CXX=c++ CMAKE_CXX_COMPILER_LAUNCHER=ccache CCACHE_NOHASHDIR=1 CCACHE_BASEDIR=/tmp \
  SKBUILD_CMAKE_DEFINE=STATECACHE_WERROR=$STATECACHE_WERROR check_install /tmp/from-git git+file:///src
