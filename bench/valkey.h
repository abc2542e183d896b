// A valkey-server of our own, and a client that adds as little as it can: it pipelines, and values go
// straight between the socket and the caller's memory. Failures throw.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "support/process.h"
#include "util/bytes.h"
#include "util/unique_fd.h"

namespace statecache::bench {

// For one thread at a time.
class ValkeyConnection {
 public:
  explicit ValkeyConnection(util::UniqueFd fd) : fd_(std::move(fd)) {}

  static void append_command(std::string& text, std::initializer_list<std::string_view> words);
  void send(std::string_view text, util::Bytes value = {});
  std::string receive_line();
  std::string command(std::initializer_list<std::string_view> words);

  // The keys are `first_key` and the numbers after it. At most `depth` commands await their answers.
  void set(uint64_t first_key, std::span<const util::MutableBytes> values, size_t depth);
  void get(uint64_t first_key, std::span<const util::MutableBytes> values, size_t depth);
  // The same with one write and one read for each `depth` commands, which suits small values.
  void set_in_batches(uint64_t first_key, std::span<const util::MutableBytes> values, size_t depth);
  void get_in_batches(uint64_t first_key, std::span<const util::MutableBytes> values, size_t depth);

 private:
  void receive_all(std::string& bytes);
  void receive_value(util::MutableBytes value);

  util::UniqueFd fd_;
  std::string received_;
  size_t taken_ = 0;
};

class Valkey {
 public:
  // The one in STATECACHE_BENCH_VALKEY, or on PATH. If there is none, it says which ratios are left out.
  static std::optional<std::string> find(std::string_view ratios);

  Valkey(const std::string& program, bool has_append_only_file);

  pid_t pid() const { return process_->pid(); }
  ValkeyConnection connect(bool over_tcp = false) const;
  // Empties its memory and its file.
  void clear() const;

 private:
  test::TempDir dir_;
  uint16_t port_ = 0;
  bool has_append_only_file_;
  std::optional<test::Process> process_;
};

}  // namespace statecache::bench
