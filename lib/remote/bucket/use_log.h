// A use log is an object in which a daemon tells `gc` which objects its lookups and puts have lately used.
// docs/store-format.md specifies it. Plain values.
#pragma once

#include <string>
#include <vector>

#include "statecache/error.h"

namespace statecache::remote {

constexpr std::string_view kUsesFolder = "uses/";
constexpr size_t kMaxLogUses = 1 << 18;

struct Use {
  uint64_t id = 0;
  int64_t used_us = 0;    // since 1970
  uint32_t position = 0;  // the number of blocks before it in its prompt

  template <class Archive>
  void serialize(Archive& archive) {
    archive(id, used_us, position);
  }
};

// Of a block of rows or an end.
uint64_t use_id_of(std::string_view name);
// Of a keyed block, whether it lies alone or in a bundle.
uint64_t use_id_of(std::string_view folder, uint64_t tag);

// Later logs sort first.
std::string new_use_log_name();
bool is_use_log(std::string_view name);

std::string seal_uses(std::string_view name, const std::vector<Use>& uses);
// Fails as unseal() does.
Result<std::vector<Use>> unseal_uses(std::string_view name, std::string_view content);

}  // namespace statecache::remote
