#include "remote/bucket/use_log.h"

#include <algorithm>
#include <random>

#include "remote/envelope.h"
#include "util/archive.h"
#include "util/checksum.h"
#include "util/clock.h"
#include "util/try.h"

namespace statecache::remote {
namespace {

constexpr size_t kNameDigits = 24;

}  // namespace

uint64_t use_id_of(std::string_view name) {
  return util::checksum(util::as_bytes(name), 0);
}

uint64_t use_id_of(std::string_view folder, uint64_t tag) {
  return util::checksum(util::as_bytes(folder), tag);
}

std::string new_use_log_name() {
  return fmt::format("{}{:016x}{:08x}", kUsesFolder, INT64_MAX - util::now_us(), std::random_device()());
}

bool is_use_log(std::string_view name) {
  return name.starts_with(kUsesFolder) && name.size() == kUsesFolder.size() + kNameDigits &&
         name.find_first_not_of("0123456789abcdef", kUsesFolder.size()) == std::string_view::npos;
}

std::string seal_uses(std::string_view name, const std::vector<Use>& uses) {
  return seal(name, util::encode(uses));
}

Result<std::vector<Use>> unseal_uses(std::string_view name, std::string_view content) {
  SC_ASSIGN(const std::string_view record, unseal(name, content));
  return util::decode<std::vector<Use>>(util::as_bytes(record), ErrorCode::Damaged, "use log");
}

}  // namespace statecache::remote
