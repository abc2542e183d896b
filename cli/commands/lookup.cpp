#include "cli/request.h"
#include "util/try.h"

namespace statecache::cli {
namespace {

Result<Report> run_lookup(const Arguments& arguments) {
  SC_ASSIGN(const Request request, load_request(arguments));
  SC_ASSIGN(const Match match,
            request.client.probe(request.manifest, request.prompt, request.lookup_options()));
  Report report = report_of(request, match);
  if (match.prefix_id != Digest{}) {
    report.text += "prefix " + to_hex(match.prefix_id) + "\n";
  }
  return report;
}

}  // namespace

Command lookup_command() {
  return {"lookup",
          "Show how much of a prompt is stored, and why the hit ends there",
          {kManifestFlag, kTokensFlag, kMaxTokensFlag, kSaltFlag},
          run_lookup};
}

}  // namespace statecache::cli
