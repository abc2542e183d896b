// The places where a fleet keeps its list of clears: the bucket, and the directory. For one thread at a time.
#pragma once

#include "remote/clears/clear_rules.h"

namespace statecache::s3 {
class Bucket;
}
namespace statecache::peers {
class Directory;
}

namespace statecache::remote {

class ClearBoard {
 public:
  struct Copy {
    Result<ClearRules> rules = ClearRules();  // it fails only with Damaged
    std::string version;                      // changes with each write
  };

  virtual ~ClearBoard() = default;

  // "the bucket" or "the directory".
  virtual std::string_view name() const = 0;
  virtual std::string url() const = 0;
  virtual Status check_writable() const = 0;

  virtual Result<Copy> read() = 0;
  // Gives false if another daemon has written since that copy was read.
  virtual Result<bool> replace(const Copy& copy, const ClearRules& rules) = 0;
};

// Each borrows its first argument.
std::unique_ptr<ClearBoard> board_in(s3::Bucket& bucket);
std::unique_ptr<ClearBoard> board_in(peers::Directory& directory, std::string url);

}  // namespace statecache::remote
