#include "store/write/row_copier.h"

#include <fcntl.h>

#include "store/support.h"

namespace statecache::test {
namespace {

// A peer's or a bucket's footer may name any tensor.
TEST(RowCopier, RefusesASegmentOfATensorWithoutRows) {
  const TempDir temporary;
  const auto dir = must(store::DataDir::open({.disks = {temporary.path("store")}}, false));
  const store::VolumeFile file = must(store::VolumeFile::open_for_writing(dir->home(), 1, O_CREAT));
  const Manifest manifest = hybrid();
  ASSERT_EQ(manifest.tensors().at(2).role, Role::State);
  for (const uint32_t tensor : {2U, 3U}) {
    store::BlockFooter block;
    block.segments.push_back({.piece = {.tensor = tensor, .rows = 1, .values = 1}, .bytes = 4});
    const auto head = store::head_of(manifest, file, block, 1);
    ASSERT_TRUE(fails(head, ErrorCode::Damaged));
    EXPECT_TRUE(contains(head.error().message, "contradicts its manifest"));
  }
}

}  // namespace
}  // namespace statecache::test
