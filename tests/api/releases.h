// Reads the folders v1, v2 and so on, each of which holds what one release documented. Failures throw.
#pragma once

#include <gtest/gtest.h>

#include <filesystem>
#include <set>
#include <sstream>
#include <string>
#include <vector>

#include "support/files.h"

namespace statecache::test {

using Names = std::set<std::string>;

inline std::vector<std::filesystem::path> releases() {
  std::vector<std::filesystem::path> found;
  for (const auto& entry : std::filesystem::directory_iterator(STATECACHE_SOURCE_DIR "/tests/api")) {
    if (entry.is_directory() && entry.path().filename().string().starts_with('v')) {
      found.push_back(entry.path());
    }
  }
  return found;
}

// Without blank lines and comments.
inline Names distinct_lines(const std::string& text) {
  Names lines;
  std::istringstream stream(text);
  for (std::string line; std::getline(stream, line);) {
    if (!line.empty() && !line.starts_with('#')) {
      lines.insert(line);
    }
  }
  return lines;
}

// The lines of every release's list of that name.
inline Names promised(const std::string& list) {
  Names names;
  for (const std::filesystem::path& release : releases()) {
    if (std::filesystem::exists(release / list)) {
      names.merge(distinct_lines(read_file(release / list)));
    }
  }
  return names;
}

// A line for each of `names` that `others` lacks.
inline std::string beyond(const Names& names, const Names& others) {
  std::string lines;
  for (const std::string& name : names) {
    lines += others.contains(name) ? "" : name + "\n";
  }
  return lines;
}

// The product may have more.
inline void expect_all_kept(const Names& actual, const std::string& list) {
  ASSERT_FALSE(promised(list).empty());
  const std::string gone = beyond(promised(list), actual);
  EXPECT_TRUE(gone.empty()) << "a release documented these, and they are gone:\n" << gone;
}

}  // namespace statecache::test
