#include "store/disk/tier_file.h"

#include "util/try.h"

namespace statecache::store {
namespace {

constexpr uint64_t kMaxBytes = 64 << 20;

}  // namespace

Status TierFile::load() {
  SC_ASSIGN(auto content, util::read_small_file(path(), kMaxBytes));
  latest_.exchange({0, content ? std::make_shared<const std::string>(*std::move(content)) : nullptr});
  return {};
}

Status TierFile::save(std::string content) {
  return writer_.call([&]() -> Status {
    SC_TRY(util::replace_small_file(path(), content));
    latest_.exchange({latest().changes + 1, std::make_shared<const std::string>(std::move(content))});
    return {};
  });
}

Status TierFile::save_again() {
  return writer_.call([&] {
    const auto content = latest().content;
    return content ? util::replace_small_file(path(), *content) : Status();
  });
}

}  // namespace statecache::store
