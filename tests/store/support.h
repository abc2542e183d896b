// What the tests of the budget, of recovery and of faults share.
#pragma once

#include <sys/stat.h>

#include <algorithm>
#include <filesystem>
#include <map>

#include "client/fixture.h"

namespace statecache::test {

// A put of it makes files of every kind.
inline Manifest hybrid() {
  return manifest_of(R"(
      {"name": "key", "role": "key", "dtype": "f16", "shape": ["batch", 2, "prefix_tokens", 64]},
      {"name": "near", "role": "value", "dtype": "f16", "window": 9, "shape": ["batch", "prefix_tokens", 64]},
      {"name": "recurrent", "role": "state", "dtype": "f32", "shape": ["batch", 2048]})");
}

// For tests that damage one block, or that need many files.
inline DaemonOptions file_per_block() {
  return {.arguments = {"--extent-size", "0"}};
}

inline const std::vector<std::string> kThreeDisks = {"one", "two", "three"};

// Ids rise within a put, so these are in the prompt's order.
inline std::vector<std::string> files_by_age(const Daemon& daemon) {
  std::vector<std::string> files = daemon.block_files();
  std::ranges::sort(files, {},
                    [](const std::string& path) { return std::filesystem::path(path).filename(); });
  return files;
}

inline ProcessResult fsck(const std::string& directory, const std::string& mode) {
  return run_program({program_path("statecached"), "--fsck", mode, "--data-dir", directory});
}

inline bool is_ok(const std::string& answer) {
  return answer.starts_with(R"({"ok":true)");
}

inline bool contains(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

// Runs an admin command that has to succeed.
inline std::string order(const Daemon& daemon, const std::string& line) {
  std::string answer = daemon.admin(line);
  if (!is_ok(answer)) {
    throw std::runtime_error(line + ": " + answer);
  }
  return answer;
}

inline std::string id_of(const Client& client, const Manifest& manifest, const Prompt& prompt) {
  return to_hex(must(client.probe(manifest, prompt)).prefix_id);
}

// Begins a put of make_state() and writes all of it.
inline Put written_put(const Client& client, const Manifest& manifest, const Prompt& prompt) {
  const Tensors state = make_state(manifest, prompt);
  std::vector<TensorOffer> offers;
  for (const Tensor& tensor : state) {
    const uint32_t index = must(manifest.find_tensor(tensor.name));
    offers.push_back({tensor.name, model::rows_of_hit(manifest, index, prompt.length()).begin});
  }
  Put put = must(client.begin_put(manifest, prompt, offers));
  must(put.write(sources_of(state)));
  return put;
}

// As du counts. Files may come and go meanwhile.
inline uint64_t disk_usage(const std::string& directory) {
  uint64_t bytes = 0;
  std::error_code error;
  for (std::filesystem::recursive_directory_iterator item(directory, error), end; item != end;
       item.increment(error)) {
    struct stat status {};
    bytes += ::lstat(item->path().c_str(), &status) == 0 ? status.st_blocks * 512 : 0;
  }
  return bytes;
}

// By the path within the directory.
inline std::map<std::string, std::string> content_of(const std::string& directory) {
  std::map<std::string, std::string> content;
  for (const std::string& path : files_under(directory)) {
    content[path.substr(directory.size())] = read_file(path);
  }
  return content;
}

inline void flip_bit(const std::string& path, uint64_t offset) {
  std::string content = read_file(path);
  content.at(offset % content.size()) ^= 0x10;
  write_file(path, content);
}

}  // namespace statecache::test
