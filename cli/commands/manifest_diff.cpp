#include <fmt/core.h>

#include "cli/request.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::cli {
namespace {

std::string for_people(const std::string& json) {
  return json.empty() ? "(absent)" : util::printable(json);
}

std::string or_null(const std::string& json) {
  return json.empty() ? "null" : json;
}

Result<Report> run_diff(const Arguments& arguments) {
  SC_ASSIGN(const Manifest left, find_manifest(arguments, arguments.text("left")));
  SC_ASSIGN(const Manifest right, find_manifest(arguments, arguments.text("right")));
  const bool equal = left == right;
  std::string text =
      equal ? fmt::format("the manifests are equal\nid {}\n", to_hex(left.id())) : "the manifests differ\n";
  std::vector<JsonObject> differences;
  for (const ManifestDifference& difference : diff(left, right)) {
    text += fmt::format("{}\n  - {}\n  + {}\n", util::printable(difference.field),
                        for_people(difference.left), for_people(difference.right));
    differences.push_back(JsonObject()
                              .text("field", difference.field)
                              .raw("left", or_null(difference.left))
                              .raw("right", or_null(difference.right)));
  }
  return Report{
      .status = equal ? ExitStatus::Done : ExitStatus::Miss,
      .text = text,
      .json = succeeded()
                  .boolean("equal", equal)
                  .text("left_id", to_hex(left.id()))
                  .text("right_id", to_hex(right.id()))
                  .objects("differences", differences)
                  .dump(),
  };
}

}  // namespace

Command manifest_diff_command() {
  return {"manifest diff",
          "Show the fields that give two manifests different ids",
          {{"left", "FILE", "One manifest", true}, {"right", "FILE", "The other", true}},
          run_diff};
}

}  // namespace statecache::cli
