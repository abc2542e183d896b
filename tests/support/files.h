// Files for tests. Failures throw.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace statecache::test {

// A new private directory, by default under TMPDIR. It is removed with its content at the end.
class TempDir {
 public:
  TempDir();
  explicit TempDir(const std::string& parent);
  TempDir(const TempDir&) = delete;
  TempDir& operator=(const TempDir&) = delete;
  ~TempDir();

  const std::string& path() const { return path_; }
  std::string path(std::string_view name) const { return path_ + "/" + std::string(name); }

 private:
  std::string path_;
};

std::string read_file(const std::string& path);
void write_file(const std::string& path, std::string_view content);

// The regular files at any depth, sorted. None if the directory doesn't exist.
std::vector<std::string> files_under(const std::string& directory);

}  // namespace statecache::test
