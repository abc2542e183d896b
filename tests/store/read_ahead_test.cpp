#include <fcntl.h>
#include <sys/mman.h>

#include <algorithm>
#include <filesystem>

#include "client/fixture.h"
#include "util/unique_fd.h"

namespace statecache::test {
namespace {

// The share of the files' pages that are in the page cache.
double resident_share(const std::vector<std::string>& paths) {
  std::vector<unsigned char> pages;
  for (const std::string& path : paths) {
    const util::UniqueFd file(::open(path.c_str(), O_RDONLY));
    const size_t bytes = std::filesystem::file_size(path);
    const size_t first = pages.size();
    pages.resize(first + (bytes - 1) / ::getpagesize() + 1);
    void* memory = ::mmap(nullptr, bytes, PROT_READ, MAP_SHARED, file.get(), 0);
    EXPECT_EQ(::mincore(memory, bytes, &pages[first]), 0);
    ::munmap(memory, bytes);
  }
  const auto resident = std::ranges::count_if(pages, [](unsigned char page) { return (page & 1) != 0; });
  return static_cast<double>(resident) / static_cast<double>(pages.size());
}

bool drop_from_page_cache(const std::vector<std::string>& paths) {
  for (const std::string& path : paths) {
    ::posix_fadvise(util::UniqueFd(::open(path.c_str(), O_RDONLY)).get(), 0, 0, POSIX_FADV_DONTNEED);
  }
  return resident_share(paths) == 0;
}

TEST(ReadAhead, AHitBringsItsColdFilesIntoMemoryBeforeAnyRead) {
  const Daemon daemon;
  const Client client = daemon.client();
  // Files of several stripes, and a short one.
  const Manifest manifest = manifest_of(kDenseTensors, R"("block_tokens": 5000,)");
  const Prompt prompt = make_prompt(10'100);
  must(put_state(client, manifest, prompt, {.sync = true}));
  if (!drop_from_page_cache(daemon.block_files())) {
    GTEST_SKIP() << "this file system keeps its files in memory";
  }
  const Hit hit = must(client.lookup(manifest, prompt));
  EXPECT_TRUE(eventually([&] { return resident_share(daemon.block_files()) == 1; }));
  EXPECT_TRUE(restores(client, manifest, prompt, prompt.length()));
}

TEST(ReadAhead, APrefetchBringsColdFilesIntoMemoryWithoutALease) {
  const Daemon daemon;
  const Client client = daemon.client();
  const std::vector<Manifest> manifests = {manifest_of(kDenseTensors, R"("block_tokens": 5000,)")};
  const Prompt prompt = make_prompt(5100);
  must(put_state(client, manifests[0], prompt));
  const Tensors state = make_state(manifests[0], make_prompt(100));
  const auto sources = sources_of(state);
  const KeyedBlock block{"key", "", 100, sources};
  must(client.put_blocks(manifests[0], {&block, 1}, {.sync = true}));
  daemon.admin("flush");
  if (!drop_from_page_cache(daemon.block_files())) {
    GTEST_SKIP() << "this file system keeps its files in memory";
  }
  EXPECT_EQ(must(client.prefetch(manifests, make_prompt(6000))), 5100);
  EXPECT_EQ(must(client.prefetch_blocks(manifests[0], {&block.key, 1})), 100);
  EXPECT_EQ(daemon.stat("leases") + daemon.stat("lookups"), 0);
  EXPECT_TRUE(eventually([&] { return resident_share(daemon.block_files()) == 1; }));
}

}  // namespace
}  // namespace statecache::test
