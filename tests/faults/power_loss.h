// A file system that promises only what POSIX does: a file's bytes last once it is synced, and a name once
// its directory is. Failures throw.
#pragma once

#include <map>
#include <memory>
#include <random>
#include <string>
#include <vector>

namespace statecache::test {

class SimulatedDisk {
 public:
  // All that the directory holds now counts as synced.
  explicit SimulatedDisk(std::string directory);

  // Follows the shim's trace of what a daemon did there since.
  void replay(std::string_view trace);

  // Writes what the disk could hold after power loss to an empty directory. Each unsynced change survives
  // with that chance, whatever came of those before it; writes are torn at sectors.
  void write_image(const std::string& target, double survival, std::mt19937_64& random) const;

 private:
  struct Node;
  using Entries = std::map<std::string, std::shared_ptr<Node>>;

  struct Change {
    // Of a file: a write, or a truncation to `offset`.
    uint64_t offset = 0;
    std::string data;
    bool truncates = false;
    // Of a directory: a rename has both.
    std::string removed;
    std::string added;
    std::shared_ptr<Node> node;
  };

  struct Content {
    std::string bytes;
    Entries entries;

    void apply(const Change& change);
  };

  struct Node {
    bool is_directory = false;
    Content synced;
    Content current;
    std::vector<Change> unsynced;

    void change(Change change);
    void sync();
  };

  std::shared_ptr<Node> load(const std::string& path);
  Node& parent_of(const std::string& path) const;
  static void write_node(const Node& node, const std::string& path, double survival, std::mt19937_64& random);

  std::string directory_;
  std::map<uint64_t, std::shared_ptr<Node>> by_inode_;
  std::shared_ptr<Node> root_;
};

}  // namespace statecache::test
