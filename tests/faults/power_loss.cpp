#include "faults/power_loss.h"

#include <sys/stat.h>

#include <cstring>
#include <filesystem>

#include "faults/shim.h"
#include "support/files.h"

namespace statecache::test {
namespace {

namespace fs = std::filesystem;
using Kind = TraceRecord::Kind;

constexpr uint64_t kSectorBytes = 512;

std::string name_of(const std::string& path) {
  return fs::path(path).filename();
}

}  // namespace

void SimulatedDisk::Content::apply(const Change& change) {
  if (change.truncates || change.offset + change.data.size() > bytes.size()) {
    bytes.resize(change.offset + change.data.size());
  }
  bytes.replace(change.offset, change.data.size(), change.data);
  entries.erase(change.removed);
  if (change.node) {
    entries[change.added] = change.node;
  }
}

void SimulatedDisk::Node::change(Change change) {
  current.apply(change);
  unsynced.push_back(std::move(change));
}

void SimulatedDisk::Node::sync() {
  for (const Change& each : unsynced) {
    synced.apply(each);
  }
  unsynced.clear();
}

SimulatedDisk::SimulatedDisk(std::string directory)
    : directory_(std::move(directory)), root_(load(directory_)) {}

std::shared_ptr<SimulatedDisk::Node> SimulatedDisk::load(const std::string& path) {
  struct stat status {};
  ::stat(path.c_str(), &status);
  auto node = by_inode_[status.st_ino] = std::make_shared<Node>();
  node->is_directory = S_ISDIR(status.st_mode);
  if (node->is_directory) {
    for (const auto& item : fs::directory_iterator(path)) {
      node->synced.entries[item.path().filename()] = load(item.path());
    }
  } else {
    node->synced.bytes = read_file(path);
  }
  node->current = node->synced;
  return node;
}

SimulatedDisk::Node& SimulatedDisk::parent_of(const std::string& path) const {
  Node* node = root_.get();
  for (const auto& part : fs::path(path).lexically_normal().lexically_relative(directory_).parent_path()) {
    node = node->current.entries.at(part).get();
  }
  return *node;
}

void SimulatedDisk::replay(std::string_view trace) {
  while (!trace.empty()) {
    TraceRecord record;
    std::memcpy(&record, trace.data(), sizeof record);
    const std::string path(trace.substr(sizeof record, record.path_bytes));
    const std::string data(trace.substr(sizeof record + path.size(), record.data_bytes));
    trace.remove_prefix(sizeof record + path.size() + data.size());
    switch (record.kind) {
      case Kind::Create:
      case Kind::MakeDirectory:
        by_inode_[record.inode] =
            std::make_shared<Node>(Node{.is_directory = record.kind == Kind::MakeDirectory});
        parent_of(path).change({.added = name_of(path), .node = by_inode_[record.inode]});
        break;
      case Kind::Write:
      case Kind::Truncate:
        by_inode_.at(record.inode)->change({record.offset, data, record.kind == Kind::Truncate});
        break;
      case Kind::Rename:
        if (&parent_of(path) != &parent_of(data)) {
          throw std::logic_error("the simulated disk renames only within a directory: " + path);
        }
        parent_of(path).change({.removed = name_of(path),
                                .added = name_of(data),
                                .node = parent_of(path).current.entries.at(name_of(path))});
        break;
      case Kind::Unlink:
        parent_of(path).change({.removed = name_of(path)});
        break;
      case Kind::Sync:
        by_inode_.at(record.inode)->sync();
        break;
      case Kind::SyncAll:
        for (const auto& [inode, node] : by_inode_) {
          node->sync();
        }
        break;
    }
  }
}

void SimulatedDisk::write_image(const std::string& target, double survival, std::mt19937_64& random) const {
  write_node(*root_, target, survival, random);
}

void SimulatedDisk::write_node(const Node& node, const std::string& path, double survival,
                               std::mt19937_64& random) {
  std::bernoulli_distribution survives(survival);
  Content content = node.synced;
  for (Change change : node.unsynced) {
    if (survives(random)) {
      content.apply(change);
    } else if (!change.data.empty() && survival > 0) {
      // Torn: the file may have its new size, and only some of the sectors.
      content.apply({.offset = random() % 2 == 0 ? change.offset + change.data.size() : 0});
      while (!change.data.empty()) {
        const std::string sector = change.data.substr(0, kSectorBytes - change.offset % kSectorBytes);
        if (survives(random)) {
          content.apply({change.offset, sector});
        }
        change.offset += sector.size();
        change.data.erase(0, sector.size());
      }
    }
  }
  if (!node.is_directory) {
    write_file(path, content.bytes);
    return;
  }
  fs::create_directories(path);
  for (const auto& [name, child] : content.entries) {
    write_node(*child, path + "/" + name, survival, random);
  }
}

}  // namespace statecache::test
