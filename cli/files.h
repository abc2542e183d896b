// The files that the CLI reads and writes. Each object is for one thread at a time.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "statecache/error.h"
#include "util/bytes.h"
#include "util/unique_fd.h"

namespace statecache::cli {

// Whatever is wrong with a file's content is bad input: "<path>: <the error's message>".
Error in_file(std::string_view path, const Error& error);

// The whole content of a file or a pipe; "-" is standard input.
Result<std::string> read_small_file(const std::string& path, size_t max_bytes);

// In byte order. Empty for what isn't a folder that can be read.
std::vector<std::string> names_in_folder(const std::string& path);

// A regular file. It is read, not mapped, so that one that shrinks gives an error instead of SIGBUS.
class InputFile {
 public:
  static Result<InputFile> open(const std::string& path);

  uint64_t size() const { return size_; }
  // Errors don't name the file.
  Status read(uint64_t offset, util::MutableBytes buffer) const;
  // Fails if the file was written to since it was opened, in which case the reads may not belong together.
  Status check_unchanged() const;

 private:
  util::UniqueFd fd_;
  uint64_t size_ = 0;
  int64_t modified_ns_ = 0;
};

// A file that takes the place of `path` whole, on commit, or else leaves no trace.
class OutputFile {
 public:
  explicit OutputFile(std::string path) : path_(std::move(path)) {}
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile();

  Status open();
  Status append(util::Bytes bytes);
  Status commit();

 private:
  Error write_error(int number) const;

  std::string path_;
  std::string target_;     // `path_` with symbolic links followed
  std::string temporary_;  // the name that it has before it is renamed
  bool linked_ = false;    // whether that name exists
  util::UniqueFd fd_;
};

}  // namespace statecache::cli
