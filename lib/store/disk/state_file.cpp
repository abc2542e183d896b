#include "store/disk/state_file.h"

#include "util/checksum.h"
#include "util/log.h"
#include "util/text.h"

namespace statecache::store {
namespace {

constexpr uint64_t kMaxStateBytes = 64 << 20;

}  // namespace

std::string seal_state(const std::string& path, std::string record) {
  const std::string_view name = std::string_view(path).substr(path.rfind('/') + 1);
  const uint64_t checksum = util::checksum(util::as_bytes(record), util::checksum(util::as_bytes(name)));
  record += util::as_text(std::as_bytes(std::span(&checksum, 1)));
  return record;
}

Result<std::optional<std::string>> read_state(const std::string& path) {
  const auto content = util::read_small_file(path, kMaxStateBytes);
  if (!content && content.error().code != ErrorCode::Damaged) {
    return content.error();
  }
  if (content && !*content) {
    return std::nullopt;
  }
  if (content && (*content)->size() > sizeof(uint64_t)) {
    std::string record = (*content)->substr(0, (*content)->size() - sizeof(uint64_t));
    if (seal_state(path, record) == **content) {
      return record;
    }
  }
  log::warning("ignoring {}, which is damaged", util::printable(path));
  return std::nullopt;
}

}  // namespace statecache::store
