#include "remote/bucket/bundle_writer.h"

#include "remote/bucket/outgoing_object.h"
#include "util/try.h"

namespace statecache::remote {
namespace {

// Fewer would fill the folder's index, and save few requests.
constexpr size_t kMinBundleBlocks = 8;
// The block that reaches this is a bundle's last. A reader downloads all of it for any one block.
constexpr uint64_t kFullBundleBytes = 8 << 20;
// Well under the time for which readers expect a bundle with an earlier name.
constexpr std::chrono::seconds kMaxIndexAge{1};

}  // namespace

Result<bool> BundleWriter::is_in_bucket(const Block& block) {
  if (shared_.is_known(view_.folder.keyed_block(block.node), view_.generation)) {
    return true;
  }
  for (const std::string& name : shared_.bundles().find(view_.folder, block.node)) {
    if (shared_.is_known(name, view_.generation)) {
      return true;
    }
    if (!renewal_us_.contains(name)) {
      SC_ASSIGN(const auto version, shared_.bucket().head(name));
      const auto found = shared_.note(view_, name, version);
      const bool is_sound = version && found && SharedObjects::needs_no_check(view_, *version, *found);
      renewal_us_[name] = is_sound ? found->renewal_us() : INT64_MIN;
    }
    if (block.label.used_us < renewal_us_[name]) {
      return true;
    }
  }
  return false;
}

Result<std::string> BundleWriter::object_of(const Block& block) {
  SC_ASSIGN(const OutgoingObject object,
            OutgoingObject::of_blocks(store_, view_.folder.keyed_block(block.node), block.parts));
  if (object.bytes() > kFullBundleBytes) {
    return Error{ErrorCode::NoSpace, "it is too large for a bundle"};
  }
  std::string bytes(object.bytes(), '\0');
  SC_TRY(object.read(0, std::as_writable_bytes(std::span(bytes))));
  return bytes;
}

Status BundleWriter::put(std::span<const Block* const> blocks, const std::vector<BundledBlock>& objects) {
  std::vector<Digest> nodes;
  Label label = blocks.front()->label;
  for (const Block* block : blocks) {
    nodes.push_back(block->node);
    label = block->label.used_us < label.used_us ? block->label : label;
  }
  BundleIndex& index = shared_.bundles();
  SC_TRY(index.refresh(view_.folder, BundleIndex::Clock::now() - kMaxIndexAge));
  const std::string name = index.new_name(view_.folder, nodes);
  const OutgoingObject bundle(seal_bundle(name, objects));
  const auto is_written = shared_.bucket().put(
      name, bundle.bytes(), std::bind_front(&OutgoingObject::read, &bundle), "", label.metadata());
  written_(name, blocks, is_written.has_value());
  if (!is_written) {
    return is_written.error();
  }
  index.add(view_.folder, name);
  shared_.remember(name, view_.generation, label);
  return {};
}

Result<std::vector<size_t>> BundleWriter::write(std::span<const Block> blocks) {
  SC_TRY(shared_.bundles().refresh(view_.folder, BundleIndex::Clock::now() - kMaxIndexAge));
  std::vector<size_t> absent;
  std::set<Digest> distinct;
  for (size_t i = 0; i < blocks.size(); ++i) {
    SC_ASSIGN(const bool is_there, is_in_bucket(blocks[i]));
    if (!is_there && distinct.insert(blocks[i].node).second) {
      absent.push_back(i);
    }
  }
  if (absent.size() < kMinBundleBlocks || shared_.bundles().is_full(view_.folder)) {
    return absent;
  }
  std::vector<size_t> left;
  for (size_t next = 0; next < absent.size();) {
    std::vector<const Block*> taken;
    std::vector<BundledBlock> objects;
    for (uint64_t bytes = 0;
         next < absent.size() && taken.size() < kMaxBundleBlocks && bytes < kFullBundleBytes; ++next) {
      const Block& block = blocks[absent[next]];
      if (auto object = object_of(block)) {
        bytes += object->size();
        taken.push_back(&block);
        objects.push_back({block.node, *std::move(object)});
      } else {
        left.push_back(absent[next]);
      }
    }
    if (!taken.empty()) {
      SC_TRY(put(taken, objects));
    }
  }
  return left;
}

}  // namespace statecache::remote
