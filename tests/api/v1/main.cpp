// Uses the whole C++ API of the first release, against a daemon with an empty store of at most 1 GiB.
#include "program.h"

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "usage: " << argv[0] << " SOCKET ADMIN_SOCKET\n";
    return 2;
  }
  use_values();
  use_manifests();
  use_store(argv[1], argv[2]);
  use_llama(argv[1]);
  std::cout << "all checks held\n";
}
