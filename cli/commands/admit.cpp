#include <fmt/core.h>

#include "cli/request.h"
#include "cli/table.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::cli {
namespace {

Result<Report> run_admit(const Arguments& arguments) {
  SC_ASSIGN(CaptureRequestShape request, request_shape_of(arguments));
  SC_ASSIGN(const Timeout timeout, arguments.duration("--timeout"));
  SC_ASSIGN(const Manifest manifest, choose_manifest(arguments));
  request.batch = manifest.batch();
  SC_TRY(manifest.peak_size(request));  // bad input is told as such without a daemon
  SC_ASSIGN(const Admission admission, client_of(arguments).admit(manifest, request, timeout));

  std::string text = fmt::format("{}: {} raw, {} stored\n", admission.admitted ? "admitted" : "refused",
                                 util::format_bytes(admission.size.raw_bytes),
                                 util::format_bytes(admission.size.stored_bytes));
  JsonObject json = succeeded();
  if (!admission.admitted) {
    text += wrap(util::printable(admission.reason));
    json = failed({ErrorCode::Refused, admission.reason});
  }
  return Report{.status = admission.admitted ? ExitStatus::Done : ExitStatus::Failed,
                .text = text,
                .json = json.boolean("admitted", admission.admitted)
                            .number("raw_bytes", admission.size.raw_bytes)
                            .number("stored_bytes", admission.size.stored_bytes)
                            .number("fitting_tokens", admission.fitting_tokens)
                            .dump()};
}

}  // namespace

Command admit_command() {
  return {"admit",
          "Check whether the store would accept a request's state",
          {kManifestFlag, kPromptTokensFlag, kMaxPredictionsFlag},
          run_admit};
}

}  // namespace statecache::cli
