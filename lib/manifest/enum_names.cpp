#include "manifest/enum_names.h"

#include <algorithm>

#include "manifest/limits.h"
#include "util/fail.h"
#include "util/text.h"

namespace statecache::model {

Error unknown_word(std::string_view what, std::string_view word, Words valid) {
  std::string list;
  for (size_t i = 0; i < valid.size(); ++i) {
    if (i > 0) {
      list += i + 1 < valid.size() ? ", " : " or ";
    }
    list += valid[i];
  }
  return util::invalid("unknown {} {} (expected {}){}", what, util::quote(word), list,
                       util::suggestion(word, valid));
}

Result<size_t> find_word(std::string_view what, std::string_view word, Words valid) {
  const auto found = std::find(valid.begin(), valid.end(), util::to_lower(word));
  if (found == valid.end()) {
    return unknown_word(what, word, valid);
  }
  return static_cast<size_t>(found - valid.begin());
}

Status validate_name(std::string_view name) {
  if (name.empty()) {
    return util::invalid("a name can't be empty");
  }
  if (name.size() > kMaxNameBytes) {
    return util::invalid("the name {} has {} bytes; the limit is {}", util::quote(name), name.size(),
                         kMaxNameBytes);
  }
  if (util::printable(name) != name) {
    return util::invalid("the name {} holds a control character or isn't UTF-8", util::quote(name));
  }
  return {};
}

}  // namespace statecache::model
