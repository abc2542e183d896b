// The language model's fields in a Hugging Face config.json. No I/O.
#pragma once

#include <initializer_list>
#include <memory>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>

#include "cli/models/cache_layout.h"
#include "cli/models/hf_families.h"

namespace statecache::cli {

// Gives each field under one name, whatever its maker calls it, and with its family's default. It notes which
// fields were read, so that one that shapes the cache in a way that nothing here knows of can be refused.
// Copies share those notes, and are for one thread at a time.
class HfConfig {
 public:
  using Json = nlohmann::json;

  // Refuses a model in which a prefix's state depends on more than the prefix.
  static Result<HfConfig> parse(std::string_view content);

  const std::string& model_type() const;
  // A blank one for a type that hf_families.h doesn't have.
  const HfFamily& family() const;

  // Null if it is absent. "a.b" is the member b of the field a.
  const Json& at(std::string_view name) const;
  bool has(std::string_view name) const { return !at(name).is_null(); }
  Result<uint64_t> number(std::string_view name, std::optional<uint64_t> fallback = {}, uint64_t minimum = 1,
                          uint64_t maximum = kMaxModelExtent) const;
  // Counts them as read: they don't matter, given what else the config says.
  void ignore(std::initializer_list<std::string_view> names) const;

  // The config as one layer sees it, with these fields in place of the model's.
  HfConfig with(const Json& overrides) const;

  // Fails if a field that was never read hints at the cache's structure.
  Status check_all_accounted_for() const;
  // The same for the fields that with() gave.
  Status check_layer_accounted_for() const;

  Error refusal(std::string_view reason) const;
  Error unexpected(std::string_view name, std::string_view expected) const;

 private:
  struct Fields;

  Status check_accounted_for(const std::string& name, const std::string& spelling) const;

  std::shared_ptr<Fields> fields_;
  Json overrides_ = Json::object();
};

// Null if there is none, also in what isn't an object.
const nlohmann::json& member_of(const nlohmann::json& object, std::string_view name);
// A string in lower case, or empty for any other value.
std::string word_of(const nlohmann::json& value);
std::string json_text(const nlohmann::json& value);

}  // namespace statecache::cli
