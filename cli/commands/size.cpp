#include <fmt/core.h>

#include "cli/request.h"
#include "statecache/capture_shape.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::cli {
namespace {

Result<Report> run_size(const Arguments& arguments) {
  SC_ASSIGN(CaptureRequestShape request, request_shape_of(arguments));
  SC_ASSIGN(const Manifest manifest, choose_manifest(arguments));
  request.batch = manifest.batch();
  SC_ASSIGN(const PayloadSize size, manifest.peak_size(request));
  return Report{
      .text = fmt::format("{}, batch {}, {}\nraw     {} ({})\nstored  {} ({})\n",
                          count_of(request.prompt_tokens, "prompt token"), request.batch,
                          count_of(request.max_predictions, "prediction"), util::format_bytes(size.raw_bytes),
                          count_of(size.raw_bytes, "byte"), util::format_bytes(size.stored_bytes),
                          count_of(size.stored_bytes, "byte")),
      .json = succeeded()
                  .number("raw_bytes", size.raw_bytes)
                  .number("stored_bytes", size.stored_bytes)
                  .number("batch", request.batch)
                  .number("prompt_tokens", request.prompt_tokens)
                  .number("max_predictions", request.max_predictions)
                  .dump(),
  };
}

}  // namespace

Command size_command() {
  return {"size",
          "Work out the bytes of a request's state, raw and stored",
          {kManifestFlag, kPromptTokensFlag, kMaxPredictionsFlag},
          run_size};
}

}  // namespace statecache::cli
